"""What a tensor is: its role, its other names, and what its family does differently."""
