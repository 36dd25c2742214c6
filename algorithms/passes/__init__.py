"""Rewrites of the float model. Each module is a plug-in of its name."""
