"""Files that are read or written over a network without being kept."""
