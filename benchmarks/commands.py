"""The CPU time and memory of the commands that work on files, as their input grows tenfold."""

import itertools
import os
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import click
import msgspec
from router_processes import MODEL, WARMFLEET, start_replicas

from warmfleet.cli import main as warmfleet
from warmfleet_loadtest.client.prompt_builder import PromptBuilder, TemplateOverhead
from warmfleet_loadtest.report.tables import TextTable
from warmfleet_loadtest.report.terminal import print_report
from warmfleet_loadtest.workloads.scenarios import build_scenario

_CHAT = build_scenario("chat")
_TURNS = [(session, turn) for session in _CHAT.sessions for turn in session.turns]
_TOKENIZER = Path(__file__).parents[1] / "loadtest/warmfleet_loadtest/engine/model"
_IDS_PER_ROUND = 10**7

type Lines = Iterator[dict[str, object]]


class CommandUsage(NamedTuple):
    cpu_seconds: float
    peak_megabytes: float


class CommandCase(NamedTuple):
    name: str
    lines: Callable[[], Lines]
    base_size: int
    command: str
    """`{}` stands for the input file."""


def generate_trace() -> Lines:
    """The chat scenario repeated, with new block ids in each round."""
    for number in itertools.count():
        for session, turn in _TURNS:
            yield {
                "timestamp": 1000 * (session.start + number * _CHAT.sessions[-1].start),
                "delay": 0,
                "session_id": f"{session.id}-{number}",
                "input_length": turn.input_length,
                "output_length": turn.output_length,
                "hash_ids": [each + number * _IDS_PER_ROUND for each in turn.hash_ids],
            }


def generate_bodies() -> Lines:
    """The chat scenario's requests, each with a leading timestamp that defeats prefix caching."""
    builder = PromptBuilder(_CHAT, TemplateOverhead(opening=0, exchange=0))
    for number, (_, turn) in enumerate(itertools.cycle(_TURNS)):
        messages = builder.build_messages(turn)
        messages[0]["content"] = f"Time: {1_700_000_000 + number}.\n{messages[0]['content']}"
        yield {"model": MODEL, "messages": messages}


def generate_pairs() -> Lines:
    """Every other pair is one question, asked twice."""
    questions = [each.turns[0].question.text for each in build_scenario("repeated").sessions]
    for number, (a, other) in enumerate(itertools.pairwise(itertools.cycle(questions))):
        b = other if number % 2 else a
        yield {"a": f"Order {number}: {a}", "b": f"Order {number}. {b}", "same": a == b}


def build_cases(url: str) -> list[CommandCase]:
    loadtest = f"loadtest --url={url} --trace={{}} --shrink=32 --out={{}}.run"
    return [
        CommandCase("doctor", generate_bodies, 500, "doctor {}"),
        CommandCase(
            "doctor, with a tokenizer",
            generate_bodies,
            500,
            f"doctor {{}} --tokenizer={_TOKENIZER}",
        ),
        CommandCase(
            "simulate, warmfleet", generate_trace, 1000, "simulate --trace={} --policy=warmfleet"
        ),
        CommandCase("simulate, every policy", generate_trace, 200, "simulate --trace={}"),
        CommandCase(
            "loadtest, reading a trace", generate_trace, 10_000, f"{loadtest} --requests=1"
        ),
        CommandCase("loadtest, with its report", generate_trace, 1000, f"{loadtest} --speed=100"),
        CommandCase("compare, two such runs", generate_trace, 1000, "compare {}.run {}.run"),
        CommandCase("calibrate", generate_pairs, 100, "calibrate {} --budget=0.9"),
    ]


def run_command(arguments: list[str], directory: Path) -> CommandUsage:
    with tempfile.TemporaryFile("w+") as log:
        command = [WARMFLEET, *arguments]
        with subprocess.Popen(command, cwd=directory, stdout=log, stderr=log) as process:
            _, status, usage = os.wait4(process.pid, 0)
        if status:
            log.seek(0)
            raise click.ClickException(f"{arguments} failed:\n{log.read()[-2000:]}")
    return CommandUsage(usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1000)


def measure_growth(case: CommandCase, directory: Path) -> list[str]:
    usages = []
    for size in (case.base_size // 10, case.base_size, case.base_size * 10):
        name = f"{case.lines.__name__}-{size}.jsonl"
        with (directory / name).open("wb") as file:
            for line in itertools.islice(case.lines(), size):
                file.write(msgspec.json.encode(line) + b"\n")
        usages.append(run_command(case.command.replace("{}", name).split(), directory))
    cells = [f"{each.cpu_seconds:.1f} s, {each.peak_megabytes:.0f} MB" for each in usages]
    ratio = usages[2].cpu_seconds / usages[1].cpu_seconds
    return [case.name, f"{case.base_size:,}", *cells, f"{ratio:.1f}x"]


def measure_help(command: str, directory: Path) -> list[str]:
    seconds = min(run_command([command, "--help"], directory).cpu_seconds for _ in range(3))
    return [command, f"{seconds:.2f} s"]


def main() -> None:
    with (
        tempfile.TemporaryDirectory() as directory,
        start_replicas(1, "--time-scale=0") as (url,),
    ):
        commands = warmfleet.list_commands(click.Context(warmfleet))
        helps = [measure_help(command, Path(directory)) for command in commands]
        rows = [measure_growth(case, Path(directory)) for case in build_cases(url)]
    columns = ["", "Lines", "0.1x", "1x", "10x", "Growth"]
    tables = [
        TextTable("CPU for --help", ["", ""], helps),
        TextTable("CPU and memory", columns, rows),
    ]
    print_report(tables, [])


if __name__ == "__main__":
    main()
