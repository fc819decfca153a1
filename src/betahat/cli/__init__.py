"""The betahat command. Results go to stdout, and everything else to stderr."""

import io
import os
import signal
import sys
import warnings
from typing import Any

from betahat.cli.commands import betahat
from betahat.cli.output import say
from betahat.errors import BetahatError, BetahatWarning


def _show_warning(message: Any, *_: Any) -> None:
    say(f"Warning: {message}")


def main() -> None:
    for stream in sys.stdout, sys.stderr:
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    # As an exit rather than a kill, so that unfinished files are removed.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    warnings.showwarning = _show_warning  # type: ignore[assignment]
    warnings.simplefilter("default", BetahatWarning)
    try:
        betahat(prog_name="betahat")
    except BetahatError as error:
        say(f"Error: {error}")
    except MemoryError:
        say("Error: There is not enough memory. Use fewer columns, levels or groups.")
    except OSError as error:
        say(f"Error: {error.strerror or error}" + (f": {error.filename!r}." if error.filename else "."))
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python would try to flush it again
    sys.exit(1)
