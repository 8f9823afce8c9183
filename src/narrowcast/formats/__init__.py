"""What a code means: element types, scale types and the table of formats. No I/O."""
