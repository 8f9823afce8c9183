"""How two checkpoints differ, and why."""
