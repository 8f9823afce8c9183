"""The public calls that join several packages."""
