"""Whether a checkpoint is right, and if not, why: `check`, `diff`, diagnosis and the report page."""
