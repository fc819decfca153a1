"""Sizes past which input is refused, before anything is allocated for it."""

MAX_COLUMNS = 10_000
MAX_FORMULA_LENGTH = 200_000
MAX_FORMULA_DEPTH = 50
MAX_DEGREE = 20
MAX_RESPONSES = 1_000_000
#: The sums that all the groups of `ols_by` hold together: about groups × (columns + 2)².
MAX_GROUP_MOMENTS = 250_000_000
MAX_HAT_ROWS = 10_000
