"""`warmfleet doctor`."""

from pathlib import Path

import click

from warmfleet.cli import INPUT_FILE_ERRORS


@click.command()
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option(
    "--tokenizer",
    metavar="DIRECTORY|NAME",
    help="Use this model's tokenizer and chat template. The default estimates 4 bytes per token.",
)
@click.option("--block-size", default=64, type=click.IntRange(1, 65536), help="Tokens per block.")
def doctor(file: Path, tokenizer: str | None, block_size: int) -> None:
    """Explain why the requests in FILE miss the prefix cache.

    FILE has request bodies in the order sent, as JSON Lines, a JSON array or an OpenAI batch,
    or ShareGPT conversations. It is gzipped if its name ends in .gz.
    """
    from rich.console import Console
    from rich.progress import Progress

    from warmfleet.doctor.diagnosis import diagnose_requests
    from warmfleet.doctor.report import format_report
    from warmfleet.doctor.request_file import iter_requests, sample_requests, spool_pipe
    from warmfleet.prompts.model_files import ModelFilesError, load_model_files
    from warmfleet.traces.records import TraceError

    try:
        files = load_model_files(tokenizer) if tokenizer else None
        with Progress(console=Console(stderr=True)) as progress, spool_pipe(file) as path:
            task = progress.add_task("Reading requests", total=None)
            sample, num_requests = sample_requests(iter_requests(path))
            requests = progress.track(iter_requests(path), total=num_requests, task_id=task)
            diagnosis = diagnose_requests(requests, sample, files, block_size)
    except (TraceError, *INPUT_FILE_ERRORS) as error:
        raise click.ClickException(f"{file}: {error}") from error
    except ModelFilesError as error:
        raise click.ClickException(str(error)) from error
    Console(highlight=False).print(format_report(diagnosis, is_estimate=files is None))
