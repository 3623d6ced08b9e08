"""Format results as sentences."""
