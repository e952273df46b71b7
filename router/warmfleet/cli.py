"""The `warmfleet` command. Subcommands are entry points, imported only when they run."""

import gzip
import io
import math
import zlib
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

import click

_COMMANDS = entry_points(group="warmfleet.commands")
INTERRUPTED_STATUS = 130
INPUT_FILE_ERRORS = (OSError, EOFError, zlib.error)
"""What opening or reading `open_input_file` can raise."""


def open_input_file(path: Path) -> io.BufferedReader:
    """Open a file for reading, decompressing it if its name ends in .gz."""
    return io.BufferedReader(gzip.open(path)) if path.suffix == ".gz" else path.open("rb")


class FiniteFloatRange(click.FloatRange):
    """click.FloatRange accepts "nan". This also rejects it, and infinities."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        number = super().convert(value, param, ctx)
        if not math.isfinite(number):
            self.fail(f"{value} is not a finite number.", param, ctx)
        return number


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(_COMMANDS.names)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return _COMMANDS[cmd_name].load() if cmd_name in _COMMANDS.names else None

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt:  # click would exit with 1, which means that a gate failed.
            ctx.exit(INTERRUPTED_STATUS)


@click.group(cls=_LazyGroup, context_settings={"show_default": True})
@click.version_option(package_name="warmfleet")
def main() -> None:
    """A prefix-cache-aware router and Kubernetes operator for vLLM fleets."""
