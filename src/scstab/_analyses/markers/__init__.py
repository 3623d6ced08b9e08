"""Whether each cluster keeps its marker genes in every run."""
