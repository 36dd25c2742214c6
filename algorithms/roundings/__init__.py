"""Ways to round weights. Each module is a plug-in of its name."""
