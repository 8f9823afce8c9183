"""Quantizing and decoding arrays. The codec knows formats and kernels, and no layout."""
