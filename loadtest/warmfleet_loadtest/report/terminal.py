"""Shows a run's progress, tables and checks in a terminal or a CI log."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

import rich.box
import rich.progress
import rich.table
from rich.console import Console
from rich.text import Text

from warmfleet_loadtest.report.findings import CheckResult
from warmfleet_loadtest.report.tables import TextTable
from warmfleet_loadtest.results import RequestResult, Slo

_STYLES = {"pass": "bold green", "fail": "bold red", "warning": "bold yellow", "note": "dim"}
_LOG_SECONDS = 10


def replace_unprintable(text: str) -> str:
    """Text from traces and servers must not inject terminal escape sequences."""
    return "".join(char if char.isprintable() else "?" for char in text)


def print_report(tables: Sequence[TextTable], checks: Sequence[CheckResult]) -> None:
    console = Console()
    for table in tables:
        title = Text(replace_unprintable(table.title), "bold")
        rich_table = rich.table.Table(
            title=title,
            title_justify="left",
            box=rich.box.SIMPLE_HEAD,
            padding=(0, 0, 0, 1),
            pad_edge=False,
        )
        for index, name in enumerate(table.columns):
            is_text = index == 0 or (table.ends_with_text and index == len(table.columns) - 1)
            rich_table.add_column(
                Text(replace_unprintable(name)),
                justify="left" if is_text else "right",
                overflow="fold",
            )
        for row_index, row in enumerate(table.rows):
            cells = [Text(replace_unprintable(cell)) for cell in row]
            for index, cell in enumerate(cells):
                if (row_index, index) in table.best_cells:  # A log has no colors.
                    cells[index] = Text.assemble("* ", cell, style=_STYLES["pass"])
            rich_table.add_row(*cells)
        console.print(rich_table)
    for check in checks:
        kind = (f"{check.kind.upper()} ", _STYLES[check.kind])
        console.print(Text.assemble(kind, replace_unprintable(check.text)), soft_wrap=True)


@contextlib.contextmanager
def show_progress(total: int, slo: Slo) -> Iterator[Callable[[RequestResult], None]]:
    """Yields the callback for each result. Without a terminal, it logs every `_LOG_SECONDS`."""
    console = Console(stderr=True)
    done = failed = in_slo = 0
    next_log = 0.0

    def format_status() -> str:
        return f"{done:,}/{total:,} requests, {in_slo / max(done, 1):.0%} in SLO, {failed:,} failed"

    def record_result(result: RequestResult) -> None:
        nonlocal done, failed, in_slo, next_log
        done += 1
        failed += bool(result.failure)
        in_slo += result.meets_slo(slo)
        if result.end < next_log:
            return
        next_log = result.end + (0.25 if console.is_terminal else _LOG_SECONDS)
        bar.update(task, completed=done, description=format_status())
        if not console.is_terminal:
            console.print(f"{result.end:4.0f} s  {format_status()}")

    columns = (rich.progress.TimeElapsedColumn(), rich.progress.BarColumn(), "{task.description}")
    with rich.progress.Progress(
        *columns, console=console, refresh_per_second=2, transient=True
    ) as bar:
        task = bar.add_task(format_status(), total=total)
        yield record_result
