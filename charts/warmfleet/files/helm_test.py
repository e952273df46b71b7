"""`helm test`: sends each model a chat request, through the Service, with the install's API key."""

import json
import os
import secrets
import sys
import time
from http import HTTPStatus
from typing import Any
from urllib.error import HTTPError
from urllib.request import Request, urlopen

TIMEOUT_SECONDS = 240


def send_request(path: str, body: object = None) -> Any:
    headers = {
        "Authorization": f"Bearer {os.environ['API_KEY'].strip()}",
        "Content-Type": "application/json",
    }
    data = json.dumps(body).encode() if body else None
    with urlopen(Request(os.environ["URL"] + path, data, headers), timeout=120) as response:
        return json.load(response)


def check_chat(model: str) -> bool:
    message = {"role": "user", "content": secrets.token_hex(4) + " warm" * 300}
    request = {"model": model, "messages": [message], "max_tokens": 1}
    try:
        send_request("/v1/chat/completions", request)
        usage = send_request("/v1/chat/completions", request)["usage"]
    except HTTPError as error:
        if error.code != HTTPStatus.NOT_FOUND:
            raise
        print(f"{model} has no chat endpoint, as expected of an embedding model or classifier.")
        return False
    cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens", "an unknown number")
    print(f"{model} responded. Cached on a repeat: {cached} of {usage['prompt_tokens']} tokens.")
    return True


def main() -> None:
    deadline = time.monotonic() + TIMEOUT_SECONDS
    expected_count = int(os.environ["MODEL_COUNT"])
    while time.monotonic() < deadline:
        try:
            models = [model["id"] for model in send_request("/v1/models")["data"]]
            last_error = f"expected {expected_count} models, but /v1/models lists {models}"
            if len(models) >= expected_count and [model for model in models if check_chat(model)]:
                return
        except HTTPError as error:
            last_error = f"{error}: {error.read().decode()}"
            if error.code == HTTPStatus.UNAUTHORIZED:
                sys.exit("The install's api-key was rejected (401). No tenant has that key.")
            if error.code < HTTPStatus.TOO_MANY_REQUESTS:
                sys.exit(last_error)
        except OSError as error:
            last_error = str(error)
        time.sleep(2)
    sys.exit(f"No successful response after {TIMEOUT_SECONDS} s: {last_error}")


main()
