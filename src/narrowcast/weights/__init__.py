"""Logical tensors that are read a slab at a time, and the views that are made of them."""
