"""Quantizes a bundle: each of its models by the ordinary pipeline, the main one on text."""
