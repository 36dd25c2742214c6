"""Ways to choose the ranges of activations. Each module is a plug-in of its name."""
