"""Whether clusters are real: the split test, the artefact screen, and which clusters to merge."""
