"""`check --load`, as far as it needs no torch: what a loader is offered, and what its answer means."""
