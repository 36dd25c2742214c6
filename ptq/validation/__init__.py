"""Measures how far a quantized model is from its float one, and where the error arises."""
