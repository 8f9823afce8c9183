"""What goes with a checkpoint when it is published: its card, and the upload."""
