"""Outside loaders as judges of our outputs. `tests/sweep.py` runs them over every architecture."""


class WrongDequantizeError(AssertionError):
    """Our fault, whatever is promised of the quantized checkpoint."""
