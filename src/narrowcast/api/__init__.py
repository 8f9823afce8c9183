"""The calls behind the commands that write a checkpoint."""
