"""What runs a model on data, one block at a time."""
