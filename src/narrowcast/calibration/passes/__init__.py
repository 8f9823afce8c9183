"""What is measured or changed as a model runs."""
