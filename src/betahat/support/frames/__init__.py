"""Tables for the user: pandas for those who gave pandas, and polars otherwise."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypeAlias, cast

from betahat.support.markup.caption import Caption as Caption

if TYPE_CHECKING:
    import pandas as pd
    import polars as pl

DataFrame: TypeAlias = "pl.DataFrame | pd.DataFrame"


def make_table(columns: Mapping[str, Any], *, pandas: bool, index: Any = None) -> DataFrame:
    if pandas:
        import pandas as pd

        return pd.DataFrame(dict(columns), index=index)
    import polars as pl

    # polars would keep an array of objects, such as text levels, as opaque objects.
    plain = {
        name: _cells(values.tolist()) if getattr(values, "dtype", None) == "O" else values
        for name, values in columns.items()
    }
    return pl.DataFrame(plain, strict=False)


def captioned(frame: DataFrame, caption: Caption | None) -> DataFrame:
    """The same frame, which prints in full under its title. Tables with a row for each input row have no caption."""
    if caption is None:
        return frame
    table: Any
    if type(frame).__module__.startswith("pandas"):
        from betahat.support.frames import for_pandas

        table = for_pandas.PandasTable(frame)
    else:
        from betahat.support.frames import for_polars

        table = for_polars.PolarsTable(frame)
    table._caption = caption
    return cast("DataFrame", table)


def row_name(index: Any, position: int) -> str:
    """In text and in plots alike: a row's label in a pandas index, or else its position from 0."""
    return str(position if index is None else index[position])


def _cells(cells: list[Any]) -> list[Any]:
    """Ids that no type of polars can hold exactly become text."""
    from decimal import Decimal

    types = set(map(type, cells)) - {type(None)}
    longest = max(abs(cell) for cell in cells if type(cell) is int) if int in types else 0
    would_round = len(types) > 1 and (longest > 2**53 or Decimal in types)  # Mixed types become floats.
    if longest >= 2**127 or would_round:
        return [None if cell is None else str(cell) for cell in cells]
    return cells
