"""Writing a file so that a failure or an interruption leaves the earlier one whole."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any

from betahat.errors import DataError, UsageError, quoted


def as_path(path: Any) -> str:
    if not isinstance(path, str | os.PathLike):
        raise UsageError(f"A file is named by a path, not by {type(path).__name__}.")
    if "\0" in (name := os.fsdecode(path)):
        raise UsageError(f"{quoted(name)} holds a zero byte, which no path can. Choose another path.")
    return os.path.expanduser(name)


@contextmanager
def replacing(path: Any) -> Iterator[IO[bytes]]:
    """A binary file that takes the place of `path` if the block ends without an error."""
    given = as_path(path)
    target = os.path.realpath(given)
    draft = os.path.join(os.path.dirname(target), f".betahat-{secrets.token_hex(6)}.tmp")
    try:
        if os.path.exists(given) and not os.path.isfile(given):  # A pipe or a device cannot be replaced.
            with open(given, "wb") as file:
                yield file
            return
        with open(draft, "xb") as file:
            if os.path.exists(target):
                shutil.copymode(target, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, target)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise DataError(f"Cannot write {quoted(given)}: {error.strerror}. Choose another path.") from error
    finally:
        with suppress(OSError):
            os.remove(draft)
