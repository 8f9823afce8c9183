"""Vision towers, as llama.cpp's projector files name them."""
