"""Tables for the user: pandas for those who gave pandas, and polars otherwise."""

from collections.abc import Mapping
from typing import Any

#: A pandas or a polars DataFrame.
Table = Any


def make_table(columns: Mapping[str, Any], *, pandas: bool, index: Any = None) -> Table:
    if pandas:
        import pandas as pd

        return pd.DataFrame(dict(columns), index=index)
    import polars as pl

    # polars would keep an array of objects, such as text levels, as opaque objects.
    plain = {
        name: values.tolist() if getattr(values, "dtype", None) == "O" else values for name, values in columns.items()
    }
    return pl.DataFrame(plain, strict=False)
