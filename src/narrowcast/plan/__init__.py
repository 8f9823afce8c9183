"""What becomes of each weight, and where it goes, decided from headers."""
