"""Files on disk or on standard input, read in blocks."""
