"""Measures how far a quantized model is from its float one, and whether that is too far."""
