"""The betahat command. Results go to stdout, and everything else to stderr."""

import io
import sys
import warnings
from typing import Any

from betahat.cli.collector import collect_seldom
from betahat.cli.commands import betahat
from betahat.cli.output import discard, say
from betahat.cli.signals import exit_on_signals
from betahat.support.errors import BetahatError, BetahatWarning


def _show_warning(message: Any, *_: Any) -> None:
    say(f"Warning: {message}")


def main() -> None:
    for stream in sys.stdout, sys.stderr:
        if isinstance(stream, io.TextIOWrapper):
            # Windows would give a file or a pipe a code page that has no mathematical letters.
            stream.reconfigure(encoding=stream.encoding if stream.isatty() else "utf-8", errors="backslashreplace")
    exit_on_signals()
    collect_seldom()
    warnings.showwarning = _show_warning  # type: ignore[assignment]
    warnings.simplefilter("default", BetahatWarning)
    try:
        # On Windows click would expand every argument that has a * or a ?, be it a pattern, a cell or a formula.
        betahat(prog_name="betahat", windows_expand_args=False)
    except BetahatError as error:
        say(f"Error: {error}")
    except MemoryError:
        say("Error: There is not enough memory. Use fewer columns, levels or groups.")
    except OSError as error:
        say(f"Error: {error.strerror or error}" + (f": {error.filename!r}." if error.filename else "."))
        discard(sys.stdout)
    sys.exit(1)
