"""Ways to choose the scales of weights. Each module is a plug-in of its name."""
