"""Language models as mlx-lm names and arranges them."""
