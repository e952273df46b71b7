import json
import re
import shlex
import signal
import subprocess
import sys
from itertools import takewhile
from pathlib import Path
from urllib.request import Request, urlopen

WARMFLEET = Path(sys.executable).with_name("warmfleet")


def fetch_cached_tokens(curl_line):
    _, url, *arguments = shlex.split(curl_line)
    *headers, body = arguments[1::2]
    with urlopen(Request(url, body.encode(), dict(h.split(": ") for h in headers))) as response:
        return json.load(response)["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_demo_has_higher_hit_rate_than_round_robin_and_its_curl_example_works():
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "encoding": "utf-8"}
    with subprocess.Popen([WARMFLEET, "demo", "--stay"], **pipes) as demo:
        try:
            output = "".join(takewhile(lambda line: "Ctrl-C" not in line, demo.stdout))
            baseline, warmfleet = map(
                float, re.search(r"whole fleet.* (\S+)%.* (\S+)%", output).groups()
            )
            assert warmfleet > baseline + 15
            assert len(re.findall(r"replica \d.*%.*%", output)) == 4

            (curl,) = re.findall(r"^curl .*", output, re.M)
            counts = [
                fetch_cached_tokens(line) for line in (curl, curl, curl.replace("alice", "bob"))
            ]
            assert counts == [0, 64, 0]

            demo.send_signal(signal.SIGINT)
            assert (demo.communicate(timeout=30)[1], demo.returncode) == ("", 0)
        finally:
            demo.kill()
