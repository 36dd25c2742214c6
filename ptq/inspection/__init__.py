"""Says what a .tflite file holds."""
