"""The values that every layer shares. Nothing here reads an AnnData."""
