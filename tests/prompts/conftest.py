import json
import shutil
from functools import cache
from importlib.resources import files as package_files
from pathlib import Path

import pytest

from warmfleet.prompts.model_files import load_model_files

SMALL_TOKENIZER = package_files("warmfleet_loadtest.engine") / "model/tokenizer.json"


def write_model_files(directory):
    shutil.copy(SMALL_TOKENIZER, directory)
    config = {"bos_token": "<|im_start|>", "eos_token": {"content": "<|im_end|>"}}
    (directory / "tokenizer_config.json").write_text(json.dumps(config))
    return directory


@pytest.fixture
def model_directory(tmp_path):
    """A model directory with a tokenizer and no chat template."""
    return write_model_files(tmp_path)


@pytest.fixture(scope="session")
def load_files(tmp_path_factory):
    """A function from a template name in templates/ to model files. None gives None."""
    directory = write_model_files(tmp_path_factory.mktemp("model"))
    templates = Path(__file__).with_name("templates")
    return cache(
        lambda name: name and load_model_files(str(directory), None, templates / f"{name}.jinja")
    )
