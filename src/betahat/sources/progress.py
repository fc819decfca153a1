"""A progress bar on standard error, for passes that turn out to be long."""

import sys
import time
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.progress import Progress

PATIENCE_SECONDS = 1.0


class ProgressBar:
    """Shown once a pass has lasted a while: always if `wanted`, and on a terminal if that is None."""

    def __init__(self, title: str, wanted: bool | None) -> None:
        self._title = title
        self._wanted = bool(sys.stderr and sys.stderr.isatty()) if wanted is None else wanted
        self._due = time.monotonic() + PATIENCE_SECONDS
        self._bar: Progress | None = None

    def update(self, rows: int, share: float | None) -> None:
        """`share` is the part that is done, where the size of the whole is known."""
        if not self._wanted or time.monotonic() < self._due:
            return
        if self._bar is None:
            self._bar = _new_bar()
            self._bar.add_task(self._title, total=None if share is None else 1.0, rows=rows)
            self._bar.start()
        self._bar.update(self._bar.task_ids[0], completed=share, rows=rows, refresh=True)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.stop()


def _new_bar() -> "Progress":
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

    console = Console(stderr=True)
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TextColumn("{task.fields[rows]:,} rows"),
        TimeRemainingColumn(),
        console=console,
        auto_refresh=False,
        transient=console.is_terminal,
        redirect_stdout=False,
        redirect_stderr=False,
    )
