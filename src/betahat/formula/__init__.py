"""Formulas: text to terms, by a closed grammar. Knows nothing of data but its column names."""
