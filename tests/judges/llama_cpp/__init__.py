"""llama.cpp and its converter as judges of the GGUF files that we write."""
