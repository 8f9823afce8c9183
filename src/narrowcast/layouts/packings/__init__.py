"""Ways to arrange one part of a quantized matrix in a tensor. Each comes with its inverse."""
