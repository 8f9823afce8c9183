"""Which layers get which precision: what users ask for, and what we know of model families."""
