"""Detects a chat template's content format: a list of parts, or a string.

vLLM infers it from the template's syntax tree. The router must agree, even where vLLM is wrong.
"""

from collections.abc import Iterator

from jinja2 import nodes


def expects_content_parts(template: nodes.Template) -> bool:
    """True if the template loops over a message's content."""
    aliases = _find_aliases(template, "messages")
    loops = list(template.find_all(nodes.For))
    message_names = {_get_path(loop.target) for loop in loops if _get_source(loop.iter) in aliases}
    contents = {f"{name}.content" for name in message_names}
    if any(_get_source(loop.iter) in contents for loop in loops):
        return True
    for macro in template.find_all(nodes.Macro):
        arguments = _iter_arguments(template, macro)
        parameters = {name for name, value in arguments if _get_source(value) in contents}
        for loop in macro.find_all(nodes.For):
            if _get_path(loop.iter) in parameters:
                return True
            loops = [other for other in loops if other is not loop]
    return any(_get_path(loop.iter) == "content" for loop in loops)


def _find_aliases(template: nodes.Template, name: str) -> set[str | None]:
    """`name`, and every variable assigned from it, directly or through filters or slices."""
    assignments = list(_iter_assignments(template))
    aliases: set[str | None] = {name}
    while found := {target for target, source in assignments if source in aliases} - aliases:
        aliases |= found
    return aliases


def _iter_assignments(template: nodes.Template) -> Iterator[tuple[str, str | None]]:
    for assignment in template.find_all(nodes.Assign):
        target, value = _get_path(assignment.target), assignment.node
        if target is None:
            continue
        yield target, _get_source(value)
        if isinstance(value, nodes.Call) and _get_path(value.node) == "namespace":
            for keyword in value.kwargs:
                yield f"{target}.{keyword.key}", _get_source(keyword.value)


def _iter_arguments(
    template: nodes.Template, macro: nodes.Macro
) -> Iterator[tuple[str, nodes.Node]]:
    for call in template.find_all(nodes.Call):
        if _get_path(call.node) == macro.name:
            yield from zip((parameter.name for parameter in macro.args), call.args, strict=False)
            yield from ((keyword.key, keyword.value) for keyword in call.kwargs)


def _get_source(node: nodes.Node | None) -> str | None:
    """The dotted path of the variable that `node` reads, ignoring filters, tests and slices."""
    match node:
        case nodes.Filter() | nodes.Test() | nodes.Getitem(arg=nodes.Slice()):
            return _get_source(node.node)
    return _get_path(node)


def _get_path(node: nodes.Node | None) -> str | None:
    match node:
        case nodes.Name():
            return node.name
        case nodes.NSRef():
            return f"{node.name}.{node.attr}"
        case nodes.Getattr(attr=field) | nodes.Getitem(arg=nodes.Const(value="content" as field)):
            return f"{_get_path(node.node)}.{field}"
    return None
