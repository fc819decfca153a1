"""X and y given as arrays, as one table."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from betahat.errors import DataError, LimitError, quoted
from betahat.limits import MAX_COLUMNS
from betahat.sources.base import Column, Kind, MemorySource, Numbers
from betahat.sources.columns import ColumnsSource, as_array, is_instance, mapping_source


@lru_cache(64)
def numbered(stem: str, count: int) -> dict[str, int]:
    """x for one column; x1, x2 and so on for several."""
    return {stem if count == 1 else f"{stem}{k + 1}": k for k in range(count)}


def is_sparse(values: object) -> bool:
    return is_instance(values, "scipy.sparse", "sparray", "spmatrix")


def matrix_source(values: Any, stem: str, names: Sequence[str] | None = None) -> MemorySource:
    """An array's columns, under `names` if there are any. `stem` is x or y."""
    title = "X" if stem == "x" else stem
    if (
        type(values) is not np.ndarray
        and not is_sparse(values)
        and not is_instance(values, "numpy.ma", "MaskedArray")
    ):
        if is_instance(values, "pandas", "Series") or is_instance(values, "polars", "Series"):
            own = values.name if isinstance(values.name, str) and values.name else stem
            return mapping_source({names[0] if names and len(names) == 1 else own: values})
        values = as_array(values, title)
    if values.ndim < 2 and names is not None:
        values = values.reshape((-1, 1) if len(names) == 1 else (1, -1))
    if values.ndim not in (1, 2):
        raise DataError(
            f"{title} has shape {values.shape}. Give it one row per observation, and one or more columns."
        )
    matrix = values.reshape(-1, 1) if values.ndim == 1 else values
    count = matrix.shape[1]
    if count > MAX_COLUMNS and stem == "x":
        raise LimitError(
            f"X has {count:,} columns, and the limit is {MAX_COLUMNS:,}. If its rows are variables, transpose it."
        )
    if names is not None and len(names) != count:
        raise DataError(
            f"{title} has {count} columns, but the model needs {len(names)}: {quoted(', '.join(names))}."
        )
    places = numbered(stem, count) if names is None else {name: k for k, name in enumerate(names)}
    if type(matrix) is np.ndarray and matrix.dtype.kind in "fiub":
        return MatrixSource(matrix, places)
    if is_sparse(matrix):
        return SparseSource(matrix.tocsc(), places)
    return ColumnsSource(list(places), lambda name: np.ravel(matrix[:, places[name]]), len(matrix))


class MatrixSource(MemorySource):
    def __init__(self, matrix: Any, places: dict[str, int]) -> None:
        self.matrix, self.places = matrix, places
        self.names, self.length = list(places), matrix.shape[0]

    def kinds(self, names: Sequence[str]) -> tuple[Kind, ...]:
        return ("number",) * len(names)

    def column(self, name: str, start: int, stop: int) -> Column:
        return Numbers(self.matrix[start:stop, self.places[name]])


class SparseSource(MatrixSource):
    """Compressed columns, made dense one batch at a time."""

    def __init__(self, matrix: Any, places: dict[str, int]) -> None:
        if not matrix.has_canonical_format:
            matrix = matrix.copy()
            matrix.sum_duplicates()
        super().__init__(matrix, places)

    def column(self, name: str, start: int, stop: int) -> Column:
        entries = slice(*self.matrix.indptr[self.places[name] :][:2])
        rows, values = self.matrix.indices[entries], self.matrix.data[entries]
        inside = slice(*rows.searchsorted([start, stop]))
        dense = np.zeros(stop - start, values.dtype)
        dense[rows[inside] - start] = values[inside]
        return Numbers(dense)


class SideBySide(MemorySource):
    """X and y. `responses` maps each response's name here to its name in y."""

    def __init__(self, x: MemorySource, y: MemorySource) -> None:
        if x.length != y.length:
            raise DataError(
                f"X has {x.length:,} rows, but y has {y.length:,}. Give X one row for each value of y."
            )
        self._x, self._y = x, y
        taken = set(x.names)
        self.responses = {f"{name} (response)" if name in taken else name: name for name in y.names}
        self.names, self.length = [*x.names, *self.responses], x.length
        self.index = y.index if x.index is None else x.index

    def kinds(self, names: Sequence[str]) -> tuple[Kind, ...]:
        own = iter(self._x.kinds([name for name in names if name not in self.responses]))
        return tuple(
            [
                self._y.kinds([self.responses[name]])[0] if name in self.responses else next(own)
                for name in names
            ]
        )

    def column(self, name: str, start: int, stop: int) -> Column:
        response = self.responses.get(name)
        return (
            self._x.column(name, start, stop) if response is None else self._y.column(response, start, stop)
        )
