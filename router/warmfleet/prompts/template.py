"""Runs a Jinja chat template in a sandbox, with the same settings and helpers as Transformers."""

import json
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from warmfleet.prompts.chat import ChatRequest, JsonObject
from warmfleet.prompts.content_format import expects_content_parts
from warmfleet.prompts.conversation import merge_developer_messages
from warmfleet.prompts.nesting import iter_nesting_levels

_CONTINUE_TAG = "CONTINUE_FINAL_MESSAGE_TAG "
_DICT_ATTRIBUTES = frozenset(dir(dict))
_MAX_INDENTS_PER_CHARACTER = 2
"""Indented JSON grows with the square of its depth. A typical tool schema has about 0.3."""


class RenderError(ValueError):
    """The template rejected the conversation, or raised an exception."""


class ChatTemplate:
    def __init__(self, source: str, special_tokens: dict[str, str]) -> None:
        """Raises jinja2.TemplateSyntaxError."""
        self.expects_content_parts = expects_content_parts(_SANDBOX.parse(source))
        self._has_developer_role = '"developer"' in source or "'developer'" in source
        self._template = _SANDBOX.from_string(source)
        # A flat dict: copying Jinja's ChainMap costs more than rendering a short chat.
        self._template.globals = {**_SANDBOX.globals, "documents": None, **special_tokens}
        self.requires_system_first = _rejects_late_system_message(source)

    def render(self, conversation: list[JsonObject], chat: ChatRequest) -> str:
        if not self._has_developer_role:
            conversation = merge_developer_messages(conversation)
        try:
            if chat.template_kwargs["continue_final_message"]:
                return _truncate_at_tag(self._apply(_append_tag(conversation), chat))
            return self._apply(conversation, chat)
        except Exception as error:  # A template is a program, and can raise anything.
            raise RenderError(str(error)) from error

    def render_probe(self, *roles: str) -> str:
        """Renders one message for each role, with the text `{role}`. Returns "" on failure."""
        conversation = [{"role": role, "content": f"{{{role}}}"} for role in roles]
        kwargs = {"add_generation_prompt": False, "continue_final_message": False}
        try:
            return self.render(conversation, ChatRequest(conversation, None, kwargs))
        except RenderError:
            return ""

    def _apply(self, conversation: list[JsonObject], chat: ChatRequest) -> str:
        return self._template.render(
            {"tools": chat.tools, **chat.template_kwargs, "messages": conversation}
        )


def _rejects_late_system_message(source: str) -> bool:
    """vLLM tests this without the helpers, so a template that calls one also counts."""
    environment = ImmutableSandboxedEnvironment(extensions=[loopcontrols])
    messages = [{"role": role, "content": "text"} for role in ("system", "user") * 2]
    try:
        environment.from_string(source).render(messages=messages, add_generation_prompt=False)
    except Exception:
        return True
    return False


def _append_tag(conversation: list[JsonObject]) -> list[JsonObject]:
    *earlier, last = conversation
    content = last["content"]
    if isinstance(content, str):
        content += _CONTINUE_TAG
    else:
        content = [*content[:-1], {**content[-1], "text": content[-1]["text"] + _CONTINUE_TAG}]
    return [*earlier, {**last, "content": content}]


def _truncate_at_tag(text: str) -> str:
    end = text.rindex(_CONTINUE_TAG.rstrip())
    was_trimmed = not text.startswith(_CONTINUE_TAG, end)
    return text[:end].rstrip() if was_trimmed else text[:end]


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and changes no output."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


class _Sandbox(ImmutableSandboxedEnvironment):
    def getattr(self, obj: Any, attribute: str) -> Any:
        # Jinja resolves `message.role` by catching AttributeError, which dominates render time.
        if type(obj) is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        return super().getattr(obj, attribute)


def _tojson(value: Any, ensure_ascii: bool = False, indent: int | None = None, **style: Any) -> str:
    if indent and _count_indents(value) > _MAX_INDENTS_PER_CHARACTER * len(json.dumps(value)):
        raise ValueError(f"The JSON has over {_MAX_INDENTS_PER_CHARACTER} indents per character.")
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **style)


def _count_indents(value: Any) -> int:
    levels = enumerate(iter_nesting_levels(value), 1)
    return sum(depth * sum(map(len, level)) for depth, level in levels)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


_SANDBOX = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols])
_SANDBOX.filters["tojson"] = _tojson
_SANDBOX.globals["raise_exception"] = _raise_exception
_SANDBOX.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
