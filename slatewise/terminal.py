"""What the commands print. Users' text never reaches the terminal as markup or control codes."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

from rich.console import Console
from rich.progress import Progress
from rich.table import Table
from rich.text import Text

out = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
err = Console(markup=False, emoji=False, highlight=False, soft_wrap=True, stderr=True)


def printable(text: object) -> str:
    """Spell out control characters, which could otherwise drive the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in str(text))


def say(text: object = "") -> None:
    out.print(printable(text))


def warn(text: object) -> None:
    err.print(printable(text))


def show_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(title=Text(printable(title)), title_justify="left", title_style="bold", box=None)
    for name in header:
        table.add_column(Text(printable(name)), overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    # A pipe has no width of its own, and folded cells are hard to search.
    (out if out.is_terminal else Console(width=200)).print(table)


@contextmanager
def progress_bar(label: str, total: int | None) -> Iterator[Callable[[int], None]]:
    """Yield a function to call with the amount done so far. Without a terminal, every tenth is a line."""
    with Progress(console=err, transient=True, disable=not err.is_terminal, refresh_per_second=4) as bar:
        task, tenths_told = bar.add_task(label, total=total), 0

        def update(done: int) -> None:
            nonlocal tenths_told
            bar.update(task, completed=done)
            tenths = 10 * done // total if total else 0
            if bar.disable and tenths > tenths_told and (bar.tasks[0].elapsed or 0) > 2:
                tenths_told = tenths
                warn(f"{label}: {10 * tenths}%")

        yield update
