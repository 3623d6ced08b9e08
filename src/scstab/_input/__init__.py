"""Read and validate the user's own data: labels, coordinates, expression and sample design."""
