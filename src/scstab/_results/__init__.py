"""A stability result, and every computation on it. Nothing here reads an AnnData."""
