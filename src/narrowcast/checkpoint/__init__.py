"""Opening a source, detecting its layout, and presenting its logical weights."""
