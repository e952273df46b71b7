"""A real Valkey server, which a test can kill, freeze and restart."""

import signal
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from valkey import ConnectionError, Valkey

VALKEY_BINARY = Path(__file__).parents[2] / ".tools/valkey/bin/valkey-server"


class ValkeyServer:
    def __init__(self, directory):
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        self.url = f"valkey://:secret@127.0.0.1:{self.port}"
        self.client = Valkey.from_url(self.url)
        self._directory = directory

    def start(self):
        options = ["--bind", "127.0.0.1", "--port", str(self.port), "--requirepass", "secret"]
        command = [VALKEY_BINARY, *options, "--save", "", "--dir", self._directory]
        self._process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        while self._process.poll() is None:
            try:
                return self.client.ping()
            except ConnectionError:
                time.sleep(0.02)
        raise RuntimeError("Valkey did not start")

    def freeze(self):
        self._process.send_signal(signal.SIGSTOP)

    def kill(self):
        self._process.kill()
        self._process.wait()


@contextmanager
def run_valkey_server():
    with tempfile.TemporaryDirectory() as directory:
        server = ValkeyServer(directory)
        server.start()
        try:
            yield server
        finally:
            server.kill()
