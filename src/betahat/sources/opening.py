"""Choosing the source for whatever the user passed as data."""

import io
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from betahat.sources.base import Field, MemorySource, Source
from betahat.sources.columns import ColumnsSource, arrow_source, is_instance, mapping_source, pandas_source
from betahat.sources.distributed import open_distributed
from betahat.sources.matrix import MatrixSource, is_sparse
from betahat.support.arrays import Array
from betahat.support.classes import record
from betahat.support.errors import DataError
from betahat.support.forks import has_polars_threads, require_polars_threads

#: A frame with this many columns, and no more rows and cells than these, costs less to copy than to read by column.
_MANY_COLUMNS, _FEW_ROWS, _MOST_COPIED = 64, 2048, 2**24


@record(frozen=True)
class Replayed:
    """Data that will be passed over again after the fit, and so are spooled if they can be read only once."""

    data: Any


class Needs(NamedTuple):
    """What is known about the use of a source as it is opened. `open_source` explains the fields."""

    wanted: Sequence[str]
    labels: Sequence[str]
    progress: bool | None
    as_written: bool
    fitted: Mapping[str, Field] | None
    ordered: Sequence[str]


def as_frame(data: Any, *, with_index: bool = False) -> MemorySource | None:
    """A table that is in memory and has column names; None for anything else. See `pandas_source`."""
    if type(data) is np.ndarray and data.dtype.names is None:
        return None
    if is_instance(data, "pandas", "DataFrame"):
        return pandas_source(data, with_index=with_index)
    if is_instance(data, "polars", "DataFrame"):
        from betahat.sources.polars_frame import PolarsSource

        return PolarsSource(data)
    if isinstance(data, Mapping) and not is_sparse(data):
        return mapping_source(data)
    if is_instance(data, "pyarrow", "Table", "RecordBatch"):
        return arrow_source(data)
    if isinstance(data, np.ndarray) and data.dtype.names:
        return ColumnsSource(data.dtype.names, data.__getitem__, len(data))
    return None


def as_whole_frame(data: Any) -> MemorySource | None:
    """As `as_frame`, where every column will be read. A short, wide frame of floats is read as one matrix."""
    if (frame := as_frame(data)) is None or len(frame.names) < _MANY_COLUMNS:
        return frame
    is_small = frame.length <= min(_FEW_ROWS, _MOST_COPIED // len(frame.names))
    if not is_small or (values := _floats_of(data)) is None:
        return frame
    matrix = MatrixSource(values, tuple(frame.names))
    matrix.traits = frame.traits
    return matrix


def _floats_of(data: Any) -> Array | None:
    """rows × columns, if it is a pandas or polars frame that holds only float64, or only float32."""
    if is_instance(data, "pandas", "DataFrame") and {*data.dtypes} in ({np.dtype("f8")}, {np.dtype("f4")}):
        return np.asarray(data)
    if is_instance(data, "polars", "DataFrame") and has_polars_threads():
        import polars as pl

        if {*map(type, data.dtypes)} in ({pl.Float64}, {pl.Float32}):
            return np.asarray(data.to_numpy())
    return None


def _frame(data: Any) -> MemorySource:
    frame = as_frame(data, with_index=True)
    if frame is None:
        raise _not_a_table(data)
    return frame


def _not_a_table(data: object) -> DataError:
    return DataError(
        "The data must be a frame, a dict of columns, a path, a Query or an iterator of frames, "
        f"not {type(data).__name__}. For arrays, use bh.ols(X=X, y=y)."
    )


def _is_path(data: object) -> bool:
    return isinstance(data, str | os.PathLike)


def is_file(data: object) -> bool:
    from betahat.sources.files.options import File

    several = isinstance(data, list | tuple) and len(data) > 0 and all(map(_is_path, data))
    return isinstance(data, File) or _is_path(data) or several


def with_text(data: Any, names: Sequence[str]) -> Any:
    """The same data, with these columns read as text if they come from files."""
    from betahat.sources.files.options import File

    if not names or not is_file(data):
        return data
    file = data if isinstance(data, File) else File(data)
    return replace(file, text=(*file.text, *names))


def is_streamed(data: object) -> bool:
    """Whether this is a table that is read piece by piece, rather than an array or a frame in memory."""
    from betahat.sources.query import Query

    return (
        is_file(data)
        or isinstance(data, Iterator | Query)
        or is_instance(data, "duckdb", "DuckDBPyRelation")
        or is_instance(data, "polars", "LazyFrame")
        or open_distributed(data) is not None
    )


def open_source(
    data: Any,
    wanted: Sequence[str],
    labels: Sequence[str] = (),
    progress: bool | None = None,
    as_written: bool = False,
    fitted: Mapping[str, Field] | None = None,
    ordered: Sequence[str] = (),
) -> Source:
    """`wanted` names the columns that will be asked for, and `labels` those that serve only as categories.

    `fitted` says how a model's own rows were read, if these are new rows for it.
    Columns in `ordered` keep the order that a file gives their categories, even though they are read as text.
    """
    if (frame := as_frame(data, with_index=True)) is not None:
        return frame
    if isinstance(data, Replayed):
        source = open_source(data.data, wanted, labels, progress, as_written, fitted, ordered)
        source.keep_for_replay()
        return source
    needs = Needs(wanted, labels, progress, as_written, fitted, ordered)
    for opener in _OPENERS:
        if (opened := opener(data, needs)) is not None:
            return opened
    raise _not_a_table(data)


def _open_files(data: Any, needs: Needs) -> Source | None:
    from betahat.sources.files.options import File

    if isinstance(data, io.IOBase):
        raise DataError("The data cannot be an open file. Give its path, or read it into a frame first.")
    if not is_file(data):
        return None
    require_polars_threads("Reading a file")
    from betahat.sources.files.source import open_files

    return open_files(data if isinstance(data, File) else File(data), **needs._asdict())


def _open_lazy(data: Any, needs: Needs) -> Source | None:
    is_dataset = is_instance(data, "pyarrow.dataset", "Dataset")
    if not is_dataset and not is_instance(data, "polars", "LazyFrame"):
        return None
    require_polars_threads("A lazy frame or dataset")
    import polars as pl

    from betahat.sources.streams import LazyFrameSource

    return LazyFrameSource(pl.scan_pyarrow_dataset(data) if is_dataset else data, needs.progress)


def _open_query(data: Any, needs: Needs) -> Source | None:
    from betahat.sources.query import Query

    if not isinstance(data, Query):
        return None
    require_polars_threads("A query")
    from betahat.sources.databases import QuerySource

    return QuerySource(data, needs.progress)


def _open_arrow_stream(data: Any, needs: Needs) -> Source | None:
    is_column = is_instance(data, "pandas", "Series") or is_instance(data, "polars", "Series")
    if is_column or not hasattr(data, "__arrow_c_stream__"):
        return None
    require_polars_threads("An Arrow stream")
    from betahat.sources.arrow_streams import ArrowStreamSource, arrow_frames
    from betahat.sources.streams import IteratorSource

    # A reader is used up by one pass.
    if hasattr(data, "read_next_batch") or isinstance(data, Iterator):
        frames = arrow_frames(lambda: data, "the Arrow stream")
        return IteratorSource(frames, lambda frame: frame, needs.progress, needs.as_written)
    return ArrowStreamSource(data, needs.progress)


def _open_frames(data: Any, needs: Needs) -> Source | None:
    if not isinstance(data, Iterable) or isinstance(data, np.ndarray | bytes) or is_instance(data, "pandas", "Series"):
        return None
    from betahat.sources.streams import IteratorSource

    return IteratorSource(data, _frame, needs.progress, needs.as_written)


#: Each gives None for data that are not of its kind. The last takes anything that can be iterated over.
_OPENERS: tuple[Callable[[Any, Needs], Source | None], ...] = (
    lambda data, _: open_distributed(data),
    _open_files,
    _open_lazy,
    _open_query,
    _open_arrow_stream,
    _open_frames,
)
