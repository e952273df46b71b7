"""vLLM's own parser and config, given the arguments of each Pod that the operator builds."""

import json
import os
import subprocess

from support.fake_cluster import make_fleet
from support.vllm import HUB_MODEL, REPOSITORY, download_snapshot, get_tool_path
from warmfleet_operator.pod_builder import build_pods

SPECS = [
    {"gpus": 3, "nodes": 2, "args": ["--pipeline-parallel-size", "2"]},
    {"gpus": 1, "nodes": 3, "kvOffload": {"hostMemory": "1Gi"}},
    {"gpus": 3, "nodes": 2, "args": ["-dp=2"]},
    {"gpus": 6, "args": ["-dp", "2"], "kvOffload": {"hostMemory": "1Gi", "peerTransfer": True}},
    {"role": "decode", "adapters": [{"name": "sql", "source": "org/sql"}]},
    {"role": "prefill", "kvOffload": {"hostMemory": "1Gi", "peerTransfer": True}},
]


def test_vllm_accepts_each_pods_arguments_and_uses_all_of_its_gpus(tmp_path):
    model, arguments, expected = str(download_snapshot(HUB_MODEL)), [], []
    for spec in SPECS:
        for rank, pod in enumerate(build_pods(make_fleet(model=model, **spec), "f-0", now=0)):
            args = pod["spec"]["containers"][0]["args"]
            arguments.append([each.replace("$(LEADER_IP)", "127.0.0.1") for each in args])
            connectors = ["NixlConnector"] * ("role" in spec)
            connectors += ["OffloadingConnector"] * ("kvOffload" in spec)
            features = {"connectors": connectors, "has_lora": "adapters" in spec}
            role = {"node_rank": rank, "headless": rank > 0}
            expected.append(role | features | {"local_gpus": spec.get("gpus", 1)})
    script, output = REPOSITORY / "tests/support/vllm_arguments.py", tmp_path / "configs.json"
    subprocess.run(
        [get_tool_path("vllm-oracle", "python"), "-P", script, json.dumps(arguments), output],
        env=os.environ | {"VLLM_TARGET_DEVICE": "cpu", "VLLM_NO_USAGE_STATS": "1"},
        check=True,
    )
    assert json.loads(output.read_text()) == expected
