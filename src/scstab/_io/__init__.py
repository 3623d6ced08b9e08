"""The result store: read, migrate and commit results. No other package writes to an AnnData."""
