"""Figures of a fit. Importing this package imports matplotlib, so do it on first use."""
