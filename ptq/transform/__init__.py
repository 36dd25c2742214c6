"""Applies a plan to a graph."""
