import pytest

from warmfleet.prompts.content_parts import find_content_parts

IMAGE = {"image_url": {"url": "https://example.com/a.png"}, "uuid": "1"}


@pytest.mark.parametrize(
    "items",
    [
        [{"role": "user", "content": [IMAGE]}],
        [{"role": "assistant", "reasoning": IMAGE}],
        [[{"role": "assistant", "reasoning": IMAGE}]],
        [{"type": "function_call_output", "output": [IMAGE]}],
        [{"role": "user", "content": [{"type": "tool_result", "content": [IMAGE]}]}],
    ],
)
def test_finds_part_wherever_vllm_reads_one(items):
    assert any(part is IMAGE for part in find_content_parts(items))


def test_tool_arguments_are_not_content_parts():
    tool_use = {"type": "tool_use", "input": {"content": [IMAGE], "reasoning": IMAGE}}

    assert find_content_parts([{"role": "assistant", "content": [tool_use]}]) == [tool_use]
