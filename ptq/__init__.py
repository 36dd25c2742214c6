"""Post-training quantization for TFLite (LiteRT) models."""
