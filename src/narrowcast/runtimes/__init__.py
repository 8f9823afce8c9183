"""Who loads a checkpoint: each runtime's rules, and the one judge that applies them."""
