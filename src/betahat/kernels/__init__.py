"""Compiled loops over arrays. Knows nothing of formulas, frames or statistics."""
