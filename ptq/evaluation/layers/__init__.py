"""Finds the operators in which the error of a quantized model arises."""
