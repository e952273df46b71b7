import pytest

from support.fake_cluster import make_fleet
from warmfleet_operator.compatibility import find_incompatibility

CRASH = "Error, exit code 2. vllm: error: unrecognized arguments: "


@pytest.mark.parametrize(
    ("image", "versions", "failures", "expected_text"),
    [
        ("vllm/vllm-openai:v0.9.2", [], [], "has vLLM 0.9: warmfleet supports vLLM 0.32 and later"),
        ("mirror.example/vllm/vllm-openai:v0.31.1@sha256:0", [""], [], "has vLLM 0.31"),
        ("own:latest", ["0.36.0", "0.30.0+cpu"], [], "own:latest has vLLM 0.30"),
        ("own:latest", [], [CRASH + "--shutdown-timeout 300"], "without --shutdown-timeout"),
        ("vllm/vllm-openai:v0.32.0", ["0.32.0"], [CRASH + "--misspelled"], None),
        ("vllm/vllm-openai:v1.0.0", [], [], None),
        ("vllm/vllm-openai:v0.9.2", ["0.36.0"], [], None),
        ("own:v0.1.0", ["0.1.dev1+g1234567", "dev"], [], None),
    ],
)
def test_old_vllm_is_found_by_tag_version_or_crash(image, versions, failures, expected_text):
    cause = find_incompatibility(make_fleet(image=image).spec, versions, failures, is_ipv6=False)
    if expected_text is None:
        assert cause is None
    else:
        assert cause[0] == "VLLMTooOld" and expected_text in cause[1]


def test_peer_transfer_is_reported_only_on_ipv6():
    spec = make_fleet(kvOffload={"hostMemory": "1Gi", "peerTransfer": True}).spec
    assert find_incompatibility(spec, [], [], is_ipv6=True)[0] == "PeerTransferNeedsIPv4"
    assert find_incompatibility(spec, [], [], is_ipv6=False) is None
    assert find_incompatibility(make_fleet().spec, [], [], is_ipv6=True) is None
