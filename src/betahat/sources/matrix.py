"""X and y given as arrays, as one table."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from betahat.sources.base import NUMBER, Column, Field, Kind, MemorySource, Numbers
from betahat.sources.columns import ColumnsSource, as_array, is_instance, mapping_source
from betahat.support.arrays import Array
from betahat.support.errors import DataError, LimitError, quoted
from betahat.support.lazy import lazy
from betahat.support.limits import MAX_COLUMNS, MAX_RESPONSES


@lru_cache(64)
def _numbered(stem: str, count: int) -> tuple[str, ...]:
    """x for one column; x1, x2 and so on for several."""
    return (stem,) if count == 1 else tuple(f"{stem}{k + 1}" for k in range(count))


def is_sparse(values: object) -> bool:
    return is_instance(values, "scipy.sparse", "sparray", "spmatrix")


def matrix_source(values: Any, stem: str, names: Sequence[str] | None = None) -> MemorySource:
    """An array's columns, under `names` if there are any. `stem` is x or y."""
    title = "X" if stem == "x" else stem
    if type(values) is not np.ndarray and not is_sparse(values) and not is_instance(values, "numpy.ma", "MaskedArray"):
        if is_instance(values, "pandas", "Series") or is_instance(values, "polars", "Series"):
            own = values.name if isinstance(values.name, str) and values.name else stem
            return mapping_source({names[0] if names and len(names) == 1 else own: values})
        if type(values).__module__.partition(".")[0] in ("dask", "dask_expr", "pyspark"):
            raise DataError(
                f"{title} is on a cluster. Give both X and y as Dask arrays, or use a formula on one frame."
            )
        values = as_array(values, title)
    if values.ndim not in (1, 2) and (values.ndim or names is None):
        raise DataError(f"{title} has shape {values.shape}. Give it one row per observation, and one or more columns.")
    # For a model of several columns, one vector is one new row.
    if values.ndim == 2:
        matrix = values
    elif names and len(names) > 1:
        matrix = values.reshape(1, -1)
    else:
        matrix = values.reshape(-1, 1)
    count = matrix.shape[1]
    if count > (limit := MAX_COLUMNS if stem == "x" else MAX_RESPONSES):
        raise LimitError(
            f"{title} has {count:,} columns, and the limit is {limit:,}. If its rows are variables, transpose it."
        )
    if names is not None and len(names) != count:
        raise DataError(f"{title} has {count} columns, but the model needs {len(names)}: {quoted(', '.join(names))}.")
    names = _numbered(stem, count) if names is None else tuple(names)
    if type(matrix) is np.ndarray and matrix.dtype.kind in "fiub":
        return MatrixSource(matrix, names)
    if is_sparse(matrix):
        return SparseSource(matrix, names)
    return ColumnsSource(names, lambda name: np.ravel(matrix[:, names.index(name)]), len(matrix))


class _Numeric(MemorySource):
    def __init__(self, values: Any, names: tuple[str, ...]) -> None:
        self.values, self.names, self.length = values, names, values.shape[0]

    @lazy
    def places(self) -> dict[str, int]:
        return {name: k for k, name in enumerate(self.names)}

    def schema(self, names: Sequence[str]) -> tuple[Field, ...]:
        return (NUMBER,) * len(names)

    def kinds(self, names: Sequence[str]) -> tuple[Kind, ...]:
        return (NUMBER.kind,) * len(names)


class MatrixSource(_Numeric):
    def column(self, name: str, start: int, stop: int) -> Column:
        return Numbers(self.values[start:stop, self.places[name]])

    def matrix(self, names: tuple[str, ...], start: int, stop: int) -> Array | None:
        if not names:
            return None
        if names == self.names:
            whole: Array = self.values
            return whole if start == 0 and stop == self.length else whole[start:stop]
        first = self.places.get(names[0], 0)
        run = slice(first, first + len(names))
        return self.values[start:stop, run] if names == self.names[run] else None


class SparseSource(_Numeric):
    """A pass that cannot use the entries as they are makes them dense one batch at a time."""

    @lazy
    def _by_column(self) -> Any:
        matrix = self.values.tocsc()
        if not matrix.has_canonical_format:
            matrix = matrix.copy()
            matrix.sum_duplicates()
        self.values = matrix
        return matrix

    def sparse(self, names: tuple[str, ...]) -> Any:
        return self._picked(self._by_column, names)

    def sparse_as_given(self, names: tuple[str, ...]) -> Any:
        """As CSR, CSC or COO. Entries may be out of order, and those in one place add up."""
        # Booleans and short integers have sums of their own.
        adds_up = self.values.dtype.kind == "f" or self.values.dtype.itemsize == 8
        is_usable = self.values.format in ("csr", "csc", "coo") and (adds_up or self.values.has_canonical_format)
        return self._picked(self.values if is_usable else self._by_column, names)

    def _picked(self, matrix: Any, names: tuple[str, ...]) -> Any:
        if matrix.dtype.kind not in "fiub" or matrix.dtype.itemsize > 8:
            return None
        return matrix if names == self.names else self._by_column[:, [self.places[name] for name in names]]

    def column(self, name: str, start: int, stop: int) -> Column:
        matrix = self._by_column
        entries = slice(*matrix.indptr[self.places[name] :][:2])
        rows, values = matrix.indices[entries], matrix.data[entries]
        inside = slice(*rows.searchsorted([start, stop]))
        dense = np.zeros(stop - start, values.dtype)
        dense[rows[inside] - start] = values[inside]
        return Numbers(dense)


@lru_cache(64)
def _joined_names(x: tuple[str, ...], y: tuple[str, ...]) -> tuple[dict[str, str], tuple[str, ...], tuple[str, ...]]:
    taken = set(x)
    responses = {f"{name} (response)" if name in taken else name: name for name in y}
    return responses, tuple(responses), (*x, *responses)


class SideBySide(MemorySource):
    """X and y. `responses` maps each response's name here to its name in y."""

    def __init__(self, x: MemorySource, y: MemorySource) -> None:
        if x.length != y.length:
            raise DataError(f"X has {x.length:,} rows, but y has {y.length:,}. Give X one row for each value of y.")
        self._x, self._y = x, y
        self.responses, self.response_names, self.names = _joined_names(tuple(x.names), tuple(y.names))
        if len(self.responses) < len(y.names):
            y.require(y.names)  # It names the column that is there twice.
        self.length = x.length
        self.traits = y.traits if x.traits.row_index is None else x.traits

    def schema(self, names: Sequence[str]) -> tuple[Field, ...]:
        own = iter(self._x.schema([name for name in names if name not in self.responses]))
        return tuple(
            self._y.schema([self.responses[name]])[0] if name in self.responses else next(own) for name in names
        )

    def kinds(self, names: Sequence[str]) -> tuple[Kind, ...]:
        # Saves a loop over the columns in the commonest fit.
        return self._x.kinds(names) if type(self._x) is type(self._y) is MatrixSource else super().kinds(names)

    def matrix(self, names: tuple[str, ...], start: int, stop: int) -> Array | None:
        return (self._y if names and names[0] in self.responses else self._x).matrix(names, start, stop)

    def sparse(self, names: tuple[str, ...]) -> Any:
        return self._x.sparse(names) if self.responses.keys().isdisjoint(names) else None

    def column(self, name: str, start: int, stop: int) -> Column:
        response = self.responses.get(name)
        return self._x.column(name, start, stop) if response is None else self._y.column(response, start, stop)
