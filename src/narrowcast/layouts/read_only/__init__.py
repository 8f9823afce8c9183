"""The layouts that are read but never written, one to a module. The registry finds them by itself."""
