"""What is wrong with one checkpoint, judged by itself."""
