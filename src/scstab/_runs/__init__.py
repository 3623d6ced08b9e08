"""A reference with its pipeline, and the runs that perturb that pipeline."""
