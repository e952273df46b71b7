"""The test cluster's processes and its network, which has no external route.

Each process gets SIGKILL when its parent thread exits, so a killed test run leaks nothing. Each
run has its own network namespace, so concurrent runs do not conflict.
"""

import asyncio
import contextlib
import ctypes
import ipaddress
import itertools
import os
from pathlib import Path

REPOSITORY_ROOT = Path(__file__).parents[2]
TOOLS_DIRECTORY = REPOSITORY_ROOT / ".tools/kubernetes/bin"

# From the benchmarking range (RFC 2544), because EndpointSlices reject loopback addresses.
NODE_IP = "198.18.0.1"
SERVICE_RANGE = "198.19.0.0/16"

_ENVIRONMENT = {"PATH": f"{TOOLS_DIRECTORY}:{os.environ['PATH']}:/usr/sbin:/sbin"}
_CLONE_NEWNET = 0x40000000
_libc = ctypes.CDLL(None, use_errno=True)
_pod_numbers = itertools.count(1)


async def spawn_process(*command, log):
    with log.open("ab") as output:
        return await asyncio.create_subprocess_exec(
            *("setpriv", "--pdeathsig=KILL", *command),
            stdin=asyncio.subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            env=_ENVIRONMENT,
            start_new_session=True,
        )


async def run_command(*command, stdin=""):
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(
        *command, stdin=pipe, stdout=pipe, stderr=pipe, env=_ENVIRONMENT
    )
    _, errors = await process.communicate(stdin.encode())
    assert process.returncode == 0, f"{command} failed: {errors.decode()}"


def open_current_network():
    return Path("/proc/thread-self/ns/net").open("rb")


@contextlib.contextmanager
def enter_network(network):
    """Put this thread, and the threads and processes that it starts, in that network."""
    with open_current_network() as original:
        _check_syscall(_libc.setns(network.fileno(), _CLONE_NEWNET))
        try:
            yield
        finally:
            _check_syscall(_libc.setns(original.fileno(), _CLONE_NEWNET))


def create_network():
    with open_current_network() as original, enter_network(original):
        _check_syscall(_libc.unshare(_CLONE_NEWNET))
        return open_current_network()


async def set_up_node():
    await _run_ip_commands(
        "link set dev lo up",
        # Without a fixed MAC address, the bridge's would change as Pods are added and removed.
        "link add name pods address 02:00:00:00:00:01 up type bridge",
        f"address add {NODE_IP}/16 dev pods",
        f"route add local {SERVICE_RANGE} dev lo",
    )


@contextlib.asynccontextmanager
async def create_pod_network():
    """Yield a new Pod's address, and the command prefix that runs a program there."""
    number = next(_pod_numbers)
    address = ipaddress.ip_address(NODE_IP) + number
    with create_network() as network:
        path = f"/proc/{os.getpid()}/fd/{network.fileno()}"
        enter = ("nsenter", f"--net={path}")
        await _run_ip_commands(
            f"link add name pod{number} up master pods type veth peer eth0 netns {path}"
        )
        await _run_ip_commands(
            "link set dev lo up",
            "link set dev eth0 up",
            f"address add {address}/16 dev eth0",
            f"route add {SERVICE_RANGE} via {NODE_IP}",
            prefix=enter,
        )
        yield str(address), enter


async def _run_ip_commands(*lines, prefix=()):
    await run_command(*prefix, "ip", "-batch", "-", stdin="\n".join(lines))


def _check_syscall(result):
    if result != 0:
        error = ctypes.get_errno()
        raise OSError(error, f"{os.strerror(error)}: the test cluster needs root, on Linux")
