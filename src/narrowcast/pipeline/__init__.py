"""Planning from headers, and running a plan. Quantizing, converting and dequantizing are this one pipeline."""
