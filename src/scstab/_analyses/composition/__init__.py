"""Whether a difference in a cluster's share between conditions persists in every run."""
