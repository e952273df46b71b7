import json

import pytest

from warmfleet.prompts.body import RequestBody
from warmfleet.prompts.model_files import ModelFilesError, load_model_files
from warmfleet.prompts.processor import PromptProcessor
from warmfleet.protocol.apis import InferenceApi

TOOLS = [{"type": "function", "function": {"name": "f"}}]


def render_chat(files, **fields):
    request = {"messages": [{"role": "user", "content": "Hi"}], **fields}
    ids = PromptProcessor(files, 16).tokenize(
        InferenceApi.CHAT, RequestBody.parse(json.dumps(request).encode())
    )
    return ids and files.tokenizer.decode(ids, skip_special_tokens=False)


def update_tokenizer_config(directory, **settings):
    path = directory / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


def test_template_precedence_is_argument_then_file_then_config(model_directory):
    update_tokenizer_config(model_directory, chat_template="config{{ eos_token }}")
    assert render_chat(load_model_files(str(model_directory))) == "config<|im_end|>"

    (model_directory / "chat_template.jinja").write_text("file")
    assert render_chat(load_model_files(str(model_directory))) == "file"

    (model_directory / "mine").write_text("mine")
    assert (
        render_chat(load_model_files(str(model_directory), None, model_directory / "mine"))
        == "mine"
    )


def test_request_with_tools_uses_tool_use_template(model_directory):
    templates = [{"name": name, "template": name} for name in ("default", "tool_use")]
    update_tokenizer_config(model_directory, chat_template=templates)
    files = load_model_files(str(model_directory))

    assert [render_chat(files), render_chat(files, tools=TOOLS)] == ["default", "tool_use"]


def test_base_model_tokenizes_only_completions(model_directory):
    files = load_model_files(str(model_directory))

    assert render_chat(files) is None
    assert PromptProcessor(files, 16).tokenize(
        InferenceApi.COMPLETIONS, RequestBody.parse(b'{"prompt": "Hi"}')
    )


def test_token_added_only_in_config_is_one_token(model_directory):
    update_tokenizer_config(
        model_directory, added_tokens_decoder={"99999": {"content": "<x>", "special": True}}
    )

    assert len(load_model_files(str(model_directory)).tokenizer.encode("<x>")) == 1


def test_template_with_bom_and_crlf_renders_the_same(model_directory):
    (model_directory / "chat_template.jinja").write_bytes("a\r\nb\r\n".encode("utf-8-sig"))

    assert render_chat(load_model_files(str(model_directory))) == "a\nb"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("tokenizer.json", None, "tokenizer.json"),
        ("tokenizer.json", "{}", "Cannot load the tokenizer of"),
        ("tokenizer_config.json", "{oops", "tokenizer_config.json: .* line 1"),
        ("chat_template.jinja", "fine\n{% if %}", "chat template of .*, line 2"),
    ],
)
def test_error_names_the_invalid_file(model_directory, name, content, message):
    (model_directory / name).unlink(missing_ok=True)
    if content:
        (model_directory / name).write_text(content)

    with pytest.raises(ModelFilesError, match=message):
        load_model_files(str(model_directory))


def test_missing_directory_raises_model_files_error(tmp_path):
    with pytest.raises(ModelFilesError, match="is not a local directory"):
        load_model_files(str(tmp_path / "models/absent"))
