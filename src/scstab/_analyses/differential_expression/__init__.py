"""Whether the genes that differ between conditions within a cluster do so in every run."""
