"""Writes a model for another toolchain: as ONNX, or for a firmware."""
