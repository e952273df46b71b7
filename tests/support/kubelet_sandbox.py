"""A container's spec as a bubblewrap command: its user, environment, volumes and read-only root."""

import base64
import re
import sys
from dataclasses import dataclass, field
from pathlib import Path

from support.cluster_control_plane import API_PORT
from support.cluster_host import NODE_IP, REPOSITORY_ROOT

_SYSTEM_DIRECTORIES = ("/bin", "/etc", "/lib", "/lib64", "/sbin", "/sys", "/usr")
_PYTHON_DIRECTORIES = (sys.base_prefix, sys.prefix, REPOSITORY_ROOT)


@dataclass
class ContainerImage:
    """A stand-in for a container image, with the host's and the virtualenv's programs."""

    entrypoint: list
    env: dict = field(default_factory=dict)
    user: int = 0
    mounts: dict = field(default_factory=dict)
    """Additional read-only host directories, by their path in the container."""


@dataclass
class ContainerConfigError(Exception):
    reason: str
    message: str


async def build_sandbox_command(pod, container):
    image = pod.kubelet.images.get(container["image"])
    if image is None:
        raise ContainerConfigError(
            "ImagePullBackOff", f'Back-off pulling image "{container["image"]}"'
        )
    security = pod.manifest["spec"]["securityContext"] | container.get("securityContext", {})
    user = security.get("runAsUser", image.user)
    if security.get("runAsNonRoot") and user == 0:
        raise ContainerConfigError(
            "CreateContainerConfigError", "runAsNonRoot, and the image runs as root"
        )
    env = await _build_environment(pod, container, image)
    arguments = [*container.get("command", image.entrypoint), *container.get("args", ())]

    command = [*pod.enter_network, "bwrap", "--die-with-parent", "--unshare-pid", "--as-pid-1"]
    command += ["--unshare-user", "--uid", str(user), "--unshare-uts", "--hostname", pod.name]
    command += ["--proc", "/proc", "--dev", "/dev", "--dir", "/tmp", "--chdir", "/", "--clearenv"]
    for name, value in env.items():
        command += ["--setenv", name, value]
    for directory in _SYSTEM_DIRECTORIES:
        command += ["--ro-bind-try", directory, directory]
    for path, text in {
        "/etc/hosts": pod.kubelet.services.build_hosts_file(pod.namespace)
        + f"{pod.ip} {pod.name}\n",
        "/etc/resolv.conf": "",
    }.items():
        (copy := pod.directory / Path(path).name).write_text(text)
        command += ["--ro-bind", copy, path]
    for mount in container.get("volumeMounts", ()):
        source = await _create_volume(pod, mount["name"]) / mount.get("subPath", "")
        command += ["--ro-bind" if mount.get("readOnly") else "--bind", source, mount["mountPath"]]
    for directory in _PYTHON_DIRECTORIES:  # After the volumes, which would hide a checkout in /tmp.
        command += ["--ro-bind", directory, directory]
    for path, source in image.mounts.items():
        command += ["--ro-bind", source, path]
    if security.get("readOnlyRootFilesystem"):
        command += ["--remount-ro", "/"]
    return [*command, "--", *(_expand_variables(str(argument), env) for argument in arguments)]


def _expand_variables(text, env):
    """Kubernetes' `$(NAME)` and `$$`."""
    return re.sub(r"\$\$|\$\((\w+)\)", lambda m: env.get(m[1], m[0]) if m[1] else "$", text)


async def _build_environment(pod, container, image):
    env = {
        "PATH": f"{sys.prefix}/bin:/usr/local/bin:/usr/bin:/bin",
        "HOSTNAME": pod.name,
        "KUBERNETES_SERVICE_HOST": NODE_IP,
        "KUBERNETES_SERVICE_PORT": str(API_PORT),
        **image.env,
    }
    for source in container.get("envFrom", ()):
        kind = "secret" if "secretRef" in source else "configMap"
        env |= await _read_data(pod, kind, source[f"{kind}Ref"])
    for variable in container.get("env", ()):
        match variable.get("valueFrom"):
            case None:
                env[variable["name"]] = _expand_variables(variable.get("value", ""), env)
            case {"fieldRef": reference}:
                env[variable["name"]] = _get_pod_field(pod, reference["fieldPath"])
            case source:
                ((kind, reference),) = source.items()
                data = await _read_data(pod, kind.removesuffix("KeyRef"), reference)
                if reference["key"] in data:
                    env[variable["name"]] = data[reference["key"]]
                elif not reference.get("optional"):
                    message = f"couldn't find key {reference['key']} in {reference['name']}"
                    raise ContainerConfigError("CreateContainerConfigError", message)
    return env


def _get_pod_field(pod, path):
    value = pod.manifest | {"status": {"podIP": pod.ip, "hostIP": NODE_IP}}
    for key in re.findall(r"(?<=\[').+(?='\])|\w+", path):
        value = value.get(key, "")
    return value


async def _read_data(pod, kind, reference):
    name = reference.get("name") or reference["secretName"]
    path = f"/api/v1/namespaces/{pod.namespace}/{kind.lower()}s/{name}"
    found = await pod.kubelet.request("GET", path)
    if found is None and not reference.get("optional"):
        raise ContainerConfigError(
            "CreateContainerConfigError", f'{kind.lower()} "{name}" not found'
        )
    data = (found or {}).get("data", {})
    return {k: base64.b64decode(v).decode() for k, v in data.items()} if kind == "secret" else data


async def _create_volume(pod, name):
    volume = next(volume for volume in pod.manifest["spec"]["volumes"] if volume["name"] == name)
    if "hostPath" in volume:
        return Path(volume["hostPath"]["path"])
    directory = pod.directory / "volumes" / name
    directory.mkdir(parents=True, exist_ok=True)
    for source in volume["projected"]["sources"] if "projected" in volume else [volume]:
        for file_name, text in (await _read_volume_files(pod, source)).items():
            (directory / file_name).write_text(text)
    return directory


async def _read_volume_files(pod, source):
    match source:
        case {"emptyDir": _}:
            return {}
        case {"secret": reference}:
            return await _read_data(pod, "secret", reference)
        case {"configMap": reference}:
            return await _read_data(pod, "configMap", reference)
        case {"downwardAPI": {"items": items}}:
            return {
                item["path"]: _get_pod_field(pod, item["fieldRef"]["fieldPath"]) for item in items
            }
        case {"serviceAccountToken": {"path": path}}:
            return {path: await _create_token(pod)}
    raise NotImplementedError(source)


async def _create_token(pod):
    account = pod.manifest["spec"]["serviceAccountName"]
    bound_to = {"apiVersion": "v1", "kind": "Pod", "name": pod.name, "uid": pod.uid}
    request = {"spec": {"boundObjectRef": bound_to, "expirationSeconds": 86400}}
    path = f"/api/v1/namespaces/{pod.namespace}/serviceaccounts/{account}/token"
    if response := await pod.kubelet.request("POST", path, request):
        return response["status"]["token"]
    raise ContainerConfigError("ContainerCreating", f'serviceaccount "{account}" not found')
