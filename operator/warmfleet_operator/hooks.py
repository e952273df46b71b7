"""The chart's pre-install and pre-upgrade hooks: applying the CRD, and generating keys."""

import logging
import secrets
from collections.abc import Sequence
from http import HTTPStatus

from warmfleet.clients.kubernetes.api import KubernetesApiError, KubernetesClient
from warmfleet.clients.kubernetes.objects import Secret
from warmfleet_operator.crd import CRD_NAME, build_crd

log = logging.getLogger(__name__)


async def apply_crd(api: KubernetesClient) -> None:
    await api.request(
        "PATCH",
        f"/apis/apiextensions.k8s.io/v1/customresourcedefinitions/{CRD_NAME}",
        build_crd(),
        "application/apply-patch+yaml",
        # Helm applies `crds/` at every install, and fails on fields that another manager owns.
        fieldManager="helm",
        force="true",
    )
    log.info("Applied %s", CRD_NAME)


async def make_secret(api: KubernetesClient, name: str, keys: Sequence[str]) -> None:
    """Generates a random value for each of `keys` that the Secret lacks. Keeps existing values."""
    try:
        await api.request("POST", api.build_path("secrets"), {"metadata": {"name": name}})
    except KubernetesApiError as error:
        if error.status != HTTPStatus.CONFLICT:
            raise
    path = api.build_path("secrets", name)
    secret = await api.get(path, Secret)
    generated = {key: secrets.token_hex(32) for key in keys if key not in secret.data}
    if generated:
        precondition = {"resourceVersion": secret.metadata.resource_version}
        await api.patch(path, {"metadata": precondition, "stringData": generated})
    log.info("Secret %s: generated keys: %s", name, ", ".join(generated) or "none")
