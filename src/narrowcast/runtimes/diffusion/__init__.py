"""The runtimes of diffusion models: a module of rules for each, and a table of what its real loader has taken."""
