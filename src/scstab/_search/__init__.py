"""The resolution sweep and the grid search: one product of settings, scored on subsamples."""
