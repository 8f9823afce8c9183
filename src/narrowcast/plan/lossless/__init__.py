"""Planning `convert`, which changes no value."""
