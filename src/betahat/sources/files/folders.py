"""A folder as a table: its data files, and the columns that hive partitions such as year=2024 put in their paths."""

import os
import re
from collections.abc import Iterator
from operator import attrgetter
from pathlib import PurePath
from urllib.parse import unquote

from betahat.support.errors import DataError, listing, quoted

#: Hidden files, a writer's markers such as _SUCCESS, Excel's lock files, and what describes the data.
_NOT_DATA = re.compile(
    r"(\.|_|~\$).*|thumbs\.db|desktop\.ini|(readme|licen[cs]e)(\.(txt|md|rst|html|pdf))?", re.IGNORECASE | re.DOTALL
)
#: These keep replaced rows in their folders, and only their logs say which files count.
_LOGS = {"_delta_log": "a Delta table", ".hoodie": "a Hudi table"}
_PACKED = (".gz", ".zst", ".xz", ".bz2")
_NULL = "__HIVE_DEFAULT_PARTITION__"


def files_in(folder: str) -> list[str]:
    for log, table in _LOGS.items():
        if os.path.isdir(os.path.join(folder, log)):
            raise DataError(f"{folder!r} is {table}, whose files may hold deleted rows. Pass a polars scan of it.")
    try:
        paths = list(_walk(folder))
    except OSError as error:
        raise DataError(f"{error.filename!r} cannot be read: {error.strerror}.") from None
    if not paths:
        raise DataError(f"The folder {folder!r} holds no data files.")
    if len(kinds := sorted(set(map(_suffix, paths)))) > 1:
        raise DataError(
            f"The folder {folder!r} holds files of several kinds: {listing(list(map(quoted, kinds)))}. "
            f"Move the others away, or name the data, as in {os.path.join(folder, '*' + kinds[-1])!r}."
        )
    return paths


def _walk(folder: str) -> Iterator[str]:
    for entry in sorted(os.scandir(folder), key=attrgetter("name")):
        if not entry.is_dir():
            if not _NOT_DATA.fullmatch(entry.name):
                yield entry.path
        elif "=" in entry.name or not entry.name.startswith((".", "_")):
            yield from _walk(entry.path)


def _suffix(path: str) -> str:
    name = PurePath(path.lower())
    return (name.with_suffix("") if name.suffix in _PACKED else name).suffix


def partition_of(path: str, folder: str) -> dict[str, str | None]:
    """The keys and values in the names of the folders between the two."""
    pairs = (name.split("=", 1) for name in PurePath(os.path.relpath(path, folder)).parts[:-1] if "=" in name)
    return {unquote(key): None if value in ("", _NULL) else unquote(value) for key, value in pairs}
