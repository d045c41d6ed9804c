"""Progress bars on stderr."""

import contextlib
import threading
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

# Told how much is done, and the total.
Report = Callable[[int, int], None]


@contextlib.contextmanager
def progress_bar(description: str, *, show: bool = True) -> Iterator[Report]:
    """A bar that vanishes when its work ends. Only the main thread draws one, and only on a terminal."""
    console = Console(stderr=True)
    if not (show and console.is_terminal and threading.current_thread() is threading.main_thread()):
        yield lambda done, total: None
        return
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn(), TimeElapsedColumn()
    with Progress(*columns, console=console, transient=True, redirect_stdout=False, refresh_per_second=4) as bar:
        task = bar.add_task(description, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
