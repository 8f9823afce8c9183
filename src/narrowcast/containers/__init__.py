"""Which file holds which bytes: names, shapes and byte ranges, with no idea of what they mean."""
