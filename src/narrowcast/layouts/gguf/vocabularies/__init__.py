"""Reading each kind of tokenizer file, without the libraries that run them."""
