"""A vLLM server as discovery reports it, from a `--replica` URL or a Kubernetes Pod."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from yarl import URL

from warmfleet.api.states import ReplicaRole, ReplicaState

_API_SUFFIX = re.compile(r"(/v1(/chat/completions|/completions|/embeddings|/models)?)?/*$")


@dataclass(frozen=True, slots=True)
class Endpoint:
    name: str
    """Its stable name on the hash ring: the Pod's name, or `host:port`."""
    url: str
    uid: str = ""
    """A new UID under the same name is a new process, with an empty cache."""
    state: ReplicaState = ReplicaState.SERVING
    revision: str = ""
    """The model's revision, which vLLM does not report."""
    host_name: str | None = None
    """If `url` has a resolved address, the name behind it, for the Host header and for TLS."""
    p2p_port: int | None = None
    """The side channel for peer pulls. vLLM adds the data-parallel rank to it."""
    template_hash: str = ""
    """Of its Pod's template. Replicas with different ones never pull from each other."""
    role: ReplicaRole = ReplicaRole.BOTH


def parse_endpoints(texts: Iterable[str]) -> list[Endpoint]:
    """Accept `host:port`, a URL with a path, or an OpenAI client's base URL. Raise ValueError.

    An endpoint is named `host:port`, followed by its path only if others share that port.
    """
    urls = dict(map(_parse_url, texts))
    authority_counts = Counter(map(get_authority, urls))
    endpoints: dict[str, Endpoint] = {}
    for url, (p2p_port, role) in urls.items():
        name = get_authority(url)
        if authority_counts[name] > 1:
            name += url.raw_path.rstrip("/")
        if name in endpoints:
            raise ValueError(f"{name} is given with both http and https")
        endpoints[name] = Endpoint(name, str(url).rstrip("/"), p2p_port=p2p_port, role=role)
    return list(endpoints.values())


def get_authority(url: URL) -> str:
    return f"{url.host_subcomponent}:{url.port}"


def _parse_url(text: str) -> tuple[URL, tuple[int | None, ReplicaRole]]:
    """Return the server's base URL, and the values of `?p2p_port=` and `?role=`."""
    url, p2p_port = URL(text if "://" in text else f"http://{text}"), None
    if (value := url.query.get("p2p_port")) is not None:
        if not (value.isdecimal() and 0 < int(value) < 2**16):
            raise ValueError(f"p2p_port must be a port from 1 to 65535, not {value!r}")
        url, p2p_port = url.without_query_params("p2p_port"), int(value)
    if (role := url.query.get("role", ReplicaRole.BOTH)) not in ReplicaRole:
        raise ValueError(f"role must be prefill, decode or both, not {role!r}")
    url = url.without_query_params("role")
    if url.scheme not in ("http", "https") or not url.host or url.user or url.query_string:
        raise ValueError("Expected a URL such as http://127.0.0.1:8001, with no password or query")
    return url.with_path(_API_SUFFIX.sub("", url.raw_path), encoded=True), (
        p2p_port,
        ReplicaRole(role),
    )
