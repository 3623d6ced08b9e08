"""Infer each stage from the values that an object stores, and check stated stages."""
