"""The salt secret: read from the environment, or generated once and saved to disk."""

import os
import secrets
import tempfile
from contextlib import suppress
from pathlib import Path

import platformdirs


def load_secret() -> bytes:
    if configured := os.environ.get("WARMFLEET_SALT_SECRET", "").strip():
        return os.fsencode(configured)
    path = platformdirs.user_state_path("warmfleet", ensure_exists=True) / "salt-secret"
    if not path.exists():
        _create_secret_file(path)
    if saved := path.read_bytes().strip():
        return saved
    raise OSError(f"{path} is empty")


def _create_secret_file(path: Path) -> None:
    # link(2) is atomic and never overwrites, so routers that start together get one secret.
    with tempfile.NamedTemporaryFile("w", dir=path.parent) as file, suppress(FileExistsError):
        file.write(secrets.token_hex(32))
        file.flush()
        os.fsync(file.fileno())
        path.hardlink_to(file.name)
