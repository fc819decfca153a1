"""Least squares in rational arithmetic, for exact=True."""

from betahat.exact.fitting import fit_exactly

__all__ = ["fit_exactly"]
