import pytest

pytest.register_assert_rewrite("support")


@pytest.fixture(autouse=True, scope="session")
def private_state(tmp_path_factory):
    """A router that a test starts keeps its secret apart from the developer's own."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture(params=["proxy", pytest.param("envoy", marks=pytest.mark.envoy)])
def transport(request, monkeypatch):
    """Runs a test through the HTTP proxy and, with `-m envoy`, through Envoy and the picker."""
    from support.envoy import start_envoy  # After `register_assert_rewrite`.

    gateway = start_envoy if request.param == "envoy" else None
    monkeypatch.setattr("support.routers.gateway", gateway)
    return request.param
