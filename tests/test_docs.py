"""The docs agree with the code."""

import re
import runpy
import shlex
from pathlib import Path

import click
import pytest

from warmfleet.cli import main
from warmfleet.config.parser import parse_config

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(language):
    for page in PAGES:
        for block in re.findall(rf"```(?:{language})\n(.*?)```", page.read_text(), re.DOTALL):
            yield page.name, block


def commands():
    for name, block in blocks("sh|bash|console"):
        for line in block.replace("\\\n", " ").splitlines():
            if found := re.match(r"(?:\$ )?(?:\w+=\S+ )*warmfleet (\w.*)", line):
                yield name, found[1]


def test_the_config_reference_is_up_to_date():
    script = runpy.run_path(ROOT / "scripts/config_page.py")
    assert script["PAGE"].read_text() == script["page"](), "run `make generate`"


@pytest.mark.parametrize(
    ("page", "text"), [b for b in blocks("yaml") if b[1].startswith("tenants:")]
)
def test_config_examples_load(page, text):
    assert parse_config(text.encode()).tenants


@pytest.mark.parametrize(("page", "line"), list(commands()))
def test_commands_use_only_options_that_exist(page, line):
    name, *arguments = shlex.split(line, comments=True)
    command = main.get_command(click.Context(main), name)
    while isinstance(command, click.Group) and arguments and arguments[0] in command.commands:
        command = command.commands[arguments.pop(0)]
    known = {"--help"} | {o for param in command.params for o in param.opts + param.secondary_opts}
    assert {word.partition("=")[0] for word in arguments if word.startswith("--")} <= known


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in readme] == []
