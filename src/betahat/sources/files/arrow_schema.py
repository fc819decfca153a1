"""What a Parquet or Arrow file says about its columns that polars does not pass on."""

import base64
import os
import re
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from io import BytesIO

import polars as pl
from arro3 import io
from arro3.core import RecordBatchReader

from betahat.sources.files.dictionaries import has_pyarrow, read_dictionaries
from betahat.sources.files.options import setting
from betahat.support.errors import DataError, quoted

#: For schemas alone. arro3 ends the process if it cannot decode a batch of rows.
_READERS: dict[str, Callable[[str], RecordBatchReader]] = {
    "parquet": io.read_parquet,
    "file": lambda path: io.read_ipc(_footer_alone(path)),
    "stream": io.read_ipc_stream,
}
_TRAILER, _THIRD_SLOT = struct.Struct("<I6s"), 8
_ZONE = re.compile(r'Timestamp\([^"()]*"([^"]+)"\)')
#: The dictionaries that arro3 is known to decode in Parquet. It fails on those of booleans.
_DECODED = re.compile(r"(Large)?Utf8|U?Int[0-9]+|Float(32|64)|Date32|Timestamp|Duration")


def _footer_alone(path: str) -> BytesIO:
    """An Arrow file with the same schema and no dictionaries, since arro3 trusts their sizes as it opens one."""
    with open(path, "rb") as file:
        file.seek(-_TRAILER.size, os.SEEK_END)
        size, magic = _TRAILER.unpack(file.read())
        file.seek(-_TRAILER.size - size, os.SEEK_END)
        footer = bytearray(file.read(size))
    # The footer is a FlatBuffers table, whose third field points to the list of dictionaries.
    (table,) = struct.unpack_from("<I", footer)
    (back_to_slots,) = struct.unpack_from("<i", footer, table)
    (slot,) = struct.unpack_from("<H", footer, table - back_to_slots + _THIRD_SLOT)
    if slot:
        (to_list,) = struct.unpack_from("<I", footer, table + slot)
        struct.pack_into("<I", footer, table + slot + to_list, 0)
    return BytesIO(footer + _TRAILER.pack(size, magic))


def _name_of(description: str) -> str:
    """Such as Int64, from a type's repr. arro3's own tests of a type are not all right."""
    return re.split(r"[<>(]", description)[1]


class ArrowSchema:
    """Columns are known by position. `layout` is "parquet", or Arrow's "file" or "stream"."""

    def __init__(self, title: str, path: str, layout: str, embedded: str | None = None) -> None:
        """`embedded` is the schema as a Parquet file holds it."""
        self._title, self._path, self._layout = title, path, layout
        with self._errors():
            reader = (
                _READERS[layout](path) if embedded is None else io.read_ipc_stream(BytesIO(base64.b64decode(embedded)))
            )
            schema = reader.schema
            self._fields = [schema.field(k) for k in range(len(schema))]
            types = [field.type for field in self._fields]
        self.names = [field.name for field in self._fields]
        descriptions = list(map(repr, types))
        distinct = {description: _name_of(description) for description in descriptions}
        kinds = [distinct[description] for description in descriptions]
        self._value_types = {k: types[k].value_type for k, kind in enumerate(kinds) if kind == "Dictionary"}
        # polars marks its own categoricals, and reads them as it wrote them.
        self.categorical = {
            k for k in self._value_types if not any(key.startswith(b"_PL_") for key in self._fields[k].metadata)
        }
        self.too_wide = {k for k, kind in enumerate(kinds) if kind == "Decimal256"}
        for field, kind in zip(self._fields, kinds, strict=True):
            if kind == "RunEndEncoded":
                raise DataError(
                    f"Column {quoted(field.name)} of {title} is run-end encoded, which polars cannot read. "
                    "Write the file without that encoding, or pass it as a pyarrow Table."
                )
            if kind == "Interval":
                raise DataError(
                    f"Column {quoted(field.name)} of {title} holds intervals, which polars cannot read. "
                    "Write the file without it, or pass it as a pyarrow Table."
                )
        self.zones = [zone for description in distinct for zone in _ZONE.findall(description)]

    def require_dictionaries(self, wanted: str) -> None:
        for k, kind in self._value_types.items():
            if self._layout == "parquet" and not _DECODED.fullmatch(_name_of(repr(kind))) and not has_pyarrow():
                raise DataError(
                    f"The order of the categories of {quoted(wanted)} cannot be read from {self._title}, because of "
                    f"the type of the categorical {quoted(self.names[k])}. Install pyarrow, "
                    f"or take them in sorted order with {setting('text', [wanted])}."
                )

    def dictionaries(self, positions: Sequence[int]) -> dict[int, pl.Series]:
        """These categorical columns' values, in their order."""
        with self._errors():
            found = read_dictionaries(self._path, self._layout, self.names, positions)
            return {position: pl.Series(values) for position, values in found.items()}

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:  # It raises bare Exceptions, and panics, whose class cannot be imported.
            reason = str(error).partition("\n")[0][:200]
            raise DataError(f"{self._title} cannot be read, and may be truncated or damaged: {reason!r}.") from error
