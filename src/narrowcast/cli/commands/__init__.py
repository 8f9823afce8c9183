"""One function per command; each module lists its own in `COMMANDS`."""
