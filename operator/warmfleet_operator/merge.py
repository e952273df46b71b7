"""Merges `podTemplate` and other overlays into a manifest."""

from typing import Any

_HANDLER_KEYS = {"exec", "grpc", "httpGet", "sleep", "tcpSocket"}
"""A probe or a lifecycle hook has exactly one of these."""


def deep_merge(base: Any, overlay: Any, field: str = "") -> Any:
    """Objects merge by key, and lists of objects by merge key. Other values are replaced.

    `field` is the key that holds `base`, or that holds the list that contains it.
    """
    if isinstance(base, dict) and isinstance(overlay, dict):
        excluded = _get_excluded_keys(base, overlay, field)
        kept = {key: value for key, value in base.items() if key not in excluded}
        return kept | {key: deep_merge(kept.get(key), value, key) for key, value in overlay.items()}
    if _is_list_of_objects(base) and _is_list_of_objects(overlay):
        merged = {_get_merge_key(item): item for item in base}
        for item in overlay:
            merged[_get_merge_key(item)] = deep_merge(merged.get(_get_merge_key(item)), item, field)
        return list(merged.values())
    return overlay


def _get_excluded_keys(base: dict[str, Any], overlay: dict[str, Any], field: str) -> set[str]:
    """The keys of `base` that Kubernetes rejects in combination with those of `overlay`."""
    if overlay.keys() & {"value", "valueFrom"}:
        return {"value", "valueFrom"}
    if overlay.keys() & _HANDLER_KEYS:
        return _HANDLER_KEYS - overlay.keys()
    if field == "volumes" and overlay.keys() - {"name"}:
        return base.keys() - overlay.keys()
    return set()


def _is_list_of_objects(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(item, dict) for item in value)


def _get_merge_key(item: dict[str, Any]) -> str:
    """`mountPath` comes first because a volume can be mounted twice. Tolerations have neither."""
    return str(item.get("mountPath") or item.get("name") or item)
