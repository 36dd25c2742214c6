"""Runs models, or segments of them, on backends behind one protocol."""
