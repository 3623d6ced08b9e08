"""Compiled array code. It releases the GIL, so callers run it in threads."""
