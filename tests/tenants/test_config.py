"""Config loading is atomic, and errors name the location and the cause."""

import asyncio
import hashlib
import json
import stat

import pytest

from support.bodies import CHAT, make_chat_body
from support.engines import run_engines
from support.routers import start_router, wait_until
from warmfleet.config.parser import ConfigError
from warmfleet.tenants.config_watcher import ConfigWatcher
from warmfleet.tenants.secret import load_secret

VALID_CONFIG = (
    "tenants:\n  acme:\n    api_keys: [sk-secret]\n    instructions: |\n      One.\n      Twö.\n"
)

INVALID_CONFIGS = {
    "": "tenants: Expected at least one tenant",
    "tenants:": "tenants: Expected at least one tenant",
    "tenants: {}": "tenants: Expected at least one tenant",
    "debug_headers: true": "tenants: Expected at least one tenant",
    "tenant: {acme: {api_keys: [sk-secret]}}": "tenants: Expected at least one tenant",
    "tenants: none": "tenants: Invalid enum value 'none'",
    "tenants: [acme]": "tenants: Expected `str | object`",
    "tenants: {acme: }": "tenants.acme: Expected `object`, got `null`",
    "tenants: {acme: {}}": "tenants.acme: Object missing required field `api_keys`",
    "tenants: {7: {api_keys: []}}": "tenants.7: Expected a name that is text",
    "tenants: {acme: {api_keys: sk-secret}}": "tenants.acme.api_keys: Expected `array`, got `str`",
    "tenants: {acme: {api_keys: [123]}}": "tenants.acme.api_keys[0]: Expected `str",
    "tenants: {acme: {api_keys: [' ']}}": "tenants.acme.api_keys[0]: Expected a key",
    "tenants: {acme: {api_keys: [{env: UNSET_KEY}]}}": "api_keys[0]: Expected the environment",
    "tenants: {acme: {api_keys: [{file: /no/such}]}}": "api_keys[0]: Expected the file",
    "tenants: {acme: {api_keys: [{file: sk-secret}]}}": "api_keys[0]: Expected the file",
    "tenants: {acme: {api_keys: [{env: sk-secret}]}}": "api_keys[0]: Expected the environment",
    "tenants: {acme: {api_keys: [{sk-secret: alice}]}}": "api_keys[0]: Expected a key, or one of",
    "tenants: {acme: {api_keys: ['${ACME_KEY}']}}": "Write {env: NAME}",
    "tenants: {acme: {api_keys: ['${ACME_KEY:-}']}}": "Write {env: NAME}",
    "tenants: {acme: {api_keys: [$ACME_KEY]}}": "Write {env: NAME}",
    "tenants: {acme: {api_keys: [], models: 'null'}}": "models: Expected `array",
    'tenants: {acme: {api_keys: ["sk-secret\\nsk-next"]}}': "it has several lines",
    "tenants: {a: {api_keys: [], limits: {tokens_per_minute: }}}": "`tokens_per_minute` is empty",
    "tenants: {acme: {api_keys: [{}]}}": "Expected exactly one of",
    "tenants: {acme: {api_keys: [], wieght: 2}}": "tenants.acme: Object contains unknown field `wi",
    "tenants: {acme: {api_keys: [], on_change: stop}}": "on_change: Expected `cancel` or `finish`",
    "tenants: {a: {api_keys: [sk-secret]}, b: {api_keys: [sk-secret]}}": "tenant `a` has the same",
    "tenants:\n  a: {api_keys: [x]}\n  a: {api_keys: [y]}": "line 3: `a` is repeated",
    "tenants:\n  acme:\n    api_keys: [sk-secret": "not valid YAML",
    "tenants:\n\tacme: {api_keys: [sk-secret]}": "line 2: not valid YAML",
    "tenants: passthrough\nlimits: {body_bytes: 1MB}": "limits.body_bytes: Expected `int`",
    "tenants: passthrough\nallowed_media_hosts: ['a.test:80']": "hosts[0]: Expected a host name",
    "tenants: passthrough\nallowed_media_hosts: ['http://a.test']": "port or path",
    "tenants: passthrough\nmodels: {m: {max_queue_seconds: -1}}": "models.m.max_queue_seconds: Exp",
    "tenants: {acme: {api_keys: [2027-13-45]}}": "not valid YAML",
    "tenants: passthrough\ndebug_headers: !!bool maybe": "not valid YAML",
    "tenants:\n  a:\n    api_keys: []\n    tools:\n      allow:\n#        - x": "`allow` is empty",
    "tenants: " + "[" * 50_000: "",
}


def load_registry(data):
    config = ConfigWatcher("tenants.yaml")
    config.load(data)
    return config.registry


@pytest.mark.parametrize("text", INVALID_CONFIGS, ids=lambda text: text[:60])
def test_error_names_file_key_and_expected_value(text):
    with pytest.raises(ConfigError) as raised:
        load_registry(text.encode())
    message = str(raised.value)
    assert message.startswith("tenants.yaml: ") and INVALID_CONFIGS[text] in message
    assert "sk-secret" not in message


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_crlf_and_bom_do_not_change_the_config(encoding):
    saved = VALID_CONFIG.replace("\n", "\r\n").encode(encoding)
    assert load_registry(saved).authenticate("sk-secret") == load_registry(
        VALID_CONFIG.encode()
    ).authenticate("sk-secret")


async def test_keys_load_from_digest_environment_and_rotating_file(tmp_path, monkeypatch):
    monkeypatch.setenv("ACME_KEY", "from-env")
    key_file = tmp_path / "key"
    key_file.write_bytes(b"\xef\xbb\xbffrom-file\r\n")
    digest = hashlib.sha256(b"from-digest").hexdigest()
    keys = [{"sha256": digest}, {"env": "ACME_KEY"}, {"file": str(key_file)}]
    async with (
        run_engines(1) as fleet,
        start_router(fleet, {"tenants": {"acme": {"api_keys": keys}}}) as harness,
    ):

        async def is_accepted(key):
            return (await harness.send_request(CHAT, make_chat_body(), key=key)).status == 200

        assert [await is_accepted(key) for key in ("from-digest", "from-env", "from-file")] == [
            True
        ] * 3
        assert not await is_accepted(digest)
        key_file.write_text("rotated")
        await wait_until(lambda: is_accepted("rotated"))
        assert not await is_accepted("from-file")

        async def is_revoked():
            return not await is_accepted("rotated")

        await harness.reconfigure("a broken config must not keep a key alive")
        key_file.unlink()
        await wait_until(is_revoked)
        assert await is_accepted("from-env")


@pytest.mark.parametrize("fault", ["UTF-16", "duplicate key", "no config"])
async def test_emptied_key_file_revokes_key_despite_other_errors(tmp_path, fault, caplog):
    for name in "abc":
        (tmp_path / name).write_text(f"sk-{name}")
    tenants = {name: {"api_keys": [{"file": str(tmp_path / name)}]} for name in "abc"}
    path = tmp_path / "config.yaml"
    path.write_text(json.dumps({"tenants": tenants}))
    config = ConfigWatcher(str(path))
    config.load(path.read_bytes())
    watch_task = asyncio.create_task(config.watch_file(path))

    if fault == "no config":
        path.unlink()
    else:
        (tmp_path / "a").write_text("sk-b", encoding="utf-16" if fault == "UTF-16" else "utf-8")
        await wait_until(lambda: config.error)
    (tmp_path / "c").write_text("")
    await wait_until(lambda: config.registry.authenticate("sk-c") is None)

    watch_task.cancel()
    tenant = config.registry.authenticate("sk-b")
    assert (tenant and tenant.name) == (None if fault == "duplicate key" else "b")
    assert ("That key is rejected" in caplog.text) == (fault != "no config")


def test_empty_key_file_is_accepted_at_startup(tmp_path):
    (revoked := tmp_path / "key").touch()
    registry = load_registry(f"tenants: {{a: {{api_keys: [{{file: {revoked}}}, sk-a]}}}}".encode())
    assert registry.authenticate("sk-a").name == "a"
    assert registry.authenticate("") is None


async def test_invalid_config_never_disables_authentication(caplog):
    async with run_engines(1) as fleet, start_router(fleet, VALID_CONFIG) as harness:
        for invalid in ("", VALID_CONFIG[:32], "tenants: {a: 1}"):
            await harness.reconfigure(invalid)
            assert (
                await harness.send_request(CHAT, make_chat_body(), key="sk-secret")
            ).status == 200
            assert (await harness.send_request(CHAT, make_chat_body(), key="unknown")).status == 401
        assert caplog.text.count("keeping the last valid config") == 3
        await harness.reconfigure(VALID_CONFIG.replace("sk-secret", "sk-new"))
        assert (await harness.send_request(CHAT, make_chat_body(), key="sk-secret")).status == 401
        assert harness.router.config.error is None


def test_secret_is_generated_once_with_private_permissions(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    monkeypatch.delenv("WARMFLEET_SALT_SECRET", raising=False)
    assert load_secret() == load_secret() != b""
    (secret_file,) = (tmp_path / "warmfleet").iterdir()
    assert stat.S_IMODE(secret_file.stat().st_mode) == 0o600
    monkeypatch.setenv("WARMFLEET_SALT_SECRET", "given\n")
    assert load_secret() == b"given"
