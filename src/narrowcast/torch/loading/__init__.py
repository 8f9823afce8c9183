"""Bringing packed weights into a model, and saving them again."""
