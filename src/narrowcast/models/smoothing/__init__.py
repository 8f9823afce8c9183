"""What smoothing needs to know of a model's blocks."""
