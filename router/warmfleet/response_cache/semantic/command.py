"""`warmfleet calibrate`."""

from contextlib import closing
from io import TextIOWrapper
from pathlib import Path
from typing import TYPE_CHECKING

import click

from warmfleet.cli import INPUT_FILE_ERRORS, FiniteFloatRange, open_input_file

if TYPE_CHECKING:
    from warmfleet.response_cache.semantic.calibration import OperatingPoint


@click.command()
@click.argument(
    "path", metavar="PAIRS", type=click.Path(exists=True, dir_okay=False, path_type=Path)
)
@click.option(
    "--model",
    metavar="DIRECTORY|NAME",
    default="Xenova/all-MiniLM-L6-v2",
    help="The config's `embedder.model`, as ONNX.",
)
@click.option(
    "--budget",
    type=FiniteFloatRange(0, 1, min_open=True, max_open=True),
    default=0.05,
    help="The maximum false hit rate.",
)
@click.option(
    "--plot",
    type=click.Path(dir_okay=False, path_type=Path),
    default="calibration.png",
    help="Output file for the plot of false hit rate against hits.",
)
def calibrate(path: Path, model: str, budget: float, plot: Path) -> None:
    """Find the semantic cache threshold that keeps false hits within a budget.

    PAIRS is JSON lines or CSV, optionally gzipped, with the queries `a` and `b`, and `same`:
    whether one response is correct for both. Exits with 1 if no threshold meets the budget.
    """
    from rich.console import Console
    from rich.progress import track

    from warmfleet.prompts.model_files import ModelFilesError
    from warmfleet.response_cache.semantic.errors import MISSING_EXTRA_MESSAGE
    from warmfleet.response_cache.semantic.pairs import PairsFileError, read_pairs

    try:
        from warmfleet.response_cache.semantic import calibration
        from warmfleet.response_cache.semantic.local_embedder import LocalEmbedder
        from warmfleet.response_cache.semantic.plot import save_plot
    except ImportError as error:
        raise click.ClickException(MISSING_EXTRA_MESSAGE) from error

    try:
        with TextIOWrapper(open_input_file(path), "utf-8-sig") as file:
            pairs = read_pairs(file.read())
        embed = LocalEmbedder(model).embed
    except UnicodeError as error:
        raise click.ClickException(f"{path}: save it as UTF-8: {error}") from error
    except (PairsFileError, *INPUT_FILE_ERRORS) as error:
        raise click.ClickException(f"{path}: {error}") from error
    except ModelFilesError as error:
        raise click.ClickException(str(error)) from error

    with closing(calibration.score_pairs(pairs, embed)) as scores:  # Ctrl-C must stop its threads.
        progress = track(scores, "Scoring pairs", len(pairs), console=Console(stderr=True))
        cosines, verified = zip(*progress, strict=True)
    curve = calibration.compute_curve(verified, pairs)
    selected = calibration.select_operating_point(curve, budget)
    click.echo(f"{len(pairs):,} pairs, of which {sum(p.same for p in pairs):,} are the same.")
    click.echo(_format_result(curve, selected, budget))
    curves = {"with lexical check": curve, "cosine only": calibration.compute_curve(cosines, pairs)}
    try:
        save_plot(plot, curves, budget, selected)
    except (OSError, ValueError) as error:
        raise click.ClickException(f"Cannot save the plot: {error}") from error
    click.echo(f"The plot is in {plot}.")
    if selected is None:
        raise SystemExit(1)


def _format_result(curve: list[OperatingPoint], best: OperatingPoint | None, budget: float) -> str:
    if best:
        return f"threshold: {best.threshold}\nIt {_format_point(best)}"
    failure = f"No threshold bounds the false hit rate within {100 * budget:g}%."
    if not curve:
        return f"{failure} No pair is a hit at any threshold."
    closest = min(curve, key=lambda point: point.upper_bound)
    hint = " More pairs may narrow the bound enough." if closest.false_hit_rate < budget else ""
    return f"{failure}\nThe closest, {closest.threshold}, {_format_point(closest)}{hint}"


def _format_point(point: OperatingPoint) -> str:
    return (
        f"serves {point.hit_count:,} pairs, {point.false_hit_count:,} of them wrongly: "
        f"{point.false_hit_rate:.1%}, with an upper bound of {point.upper_bound:.1%}."
    )
