"""Diffusion models: their families, and their two sets of names."""
