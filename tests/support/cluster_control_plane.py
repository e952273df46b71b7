"""etcd, the API server, the controller manager and the scheduler, as processes."""

import asyncio
import json
import secrets
import ssl
from pathlib import Path

import aiohttp

from support.cluster_host import NODE_IP, SERVICE_RANGE, run_command, spawn_process

API_PORT = 6443
API_URL = f"https://{NODE_IP}:{API_PORT}"

_ETCD_URL = "http://127.0.0.1:2379"
_USERS = {
    "admin": "system:masters",
    "system:kube-controller-manager": "",
    "system:kube-scheduler": "",
}
_CONTROLLERS = (
    "clusterrole-aggregation,deployment,disruption,endpointslice,garbagecollector,job,namespace,"
    "replicaset,root-ca-cert-publisher,serviceaccount"
)


class ControlPlane:
    def __init__(self, directory: Path):
        self.directory = directory
        self.certificate = directory / "tls.crt"
        self.kubeconfig = directory / "admin.kubeconfig"
        self._tokens = {user: secrets.token_hex() for user in _USERS}
        self._processes = {}

    async def start(self):
        await self._write_credentials()
        self.api = aiohttp.ClientSession(
            API_URL,
            headers={"Authorization": f"Bearer {self._tokens['admin']}"},
            connector=aiohttp.TCPConnector(
                ssl=ssl.create_default_context(cafile=self.certificate), limit=0
            ),
            raise_for_status=True,
            read_bufsize=2**22,
        )
        await self._start_process(
            "etcd",
            f"--data-dir={self.directory}/etcd",
            f"--listen-client-urls={_ETCD_URL}",
            f"--advertise-client-urls={_ETCD_URL}",
            "--unsafe-no-fsync",
            # Without it, a watch on an unchanging resource ends in a 504.
            "--experimental-watch-progress-notify-interval=250ms",
        )
        await self.start_api_server()

    async def start_api_server(self):
        await self._start_process(
            "kube-apiserver",
            f"--etcd-servers={_ETCD_URL}",
            f"--bind-address={NODE_IP}",
            f"--advertise-address={NODE_IP}",
            f"--secure-port={API_PORT}",
            f"--tls-cert-file={self.certificate}",
            f"--tls-private-key-file={self.directory}/tls.key",
            f"--token-auth-file={self.directory}/tokens.csv",
            f"--service-account-issuer={API_URL}",
            f"--service-account-key-file={self.directory}/tls.key",
            f"--service-account-signing-key-file={self.directory}/tls.key",
            f"--service-cluster-ip-range={SERVICE_RANGE}",
            "--authorization-mode=RBAC",
            "--endpoint-reconciler-type=none",
            "--enable-admission-plugins=OwnerReferencesPermissionEnforcement",
            "--disable-admission-plugins=TaintNodesByCondition",
        )
        async with asyncio.timeout(180):
            while not await self._is_ready():
                await asyncio.sleep(0.2)
        # Restarted with the API server, so that tests do not wait for their reconnect back-off.
        for program in ("kube-controller-manager", "kube-scheduler"):
            await self._start_process(
                program,
                f"--kubeconfig={self.directory}/{program}.kubeconfig",
                "--secure-port=0",
                "--leader-elect=false",
                *(self._build_controller_flags() if program == "kube-controller-manager" else ()),
            )

    async def stop_api_server(self):
        for program in ("kube-apiserver", "kube-controller-manager", "kube-scheduler"):
            await self._kill_process(program)

    async def stop(self):
        for program in list(self._processes):
            await self._kill_process(program)
        await self.api.close()

    def _build_controller_flags(self):
        return (
            f"--controllers={_CONTROLLERS}",
            f"--root-ca-file={self.certificate}",
            "--use-service-account-credentials",
            "--kube-api-qps=200",
        )

    async def _start_process(self, program, *flags):
        log = self.directory / f"{program}.log"
        self._processes[program] = await spawn_process(program, *flags, log=log)

    async def _kill_process(self, program):
        process = self._processes.pop(program)
        if process.returncode is None:
            process.kill()
        await process.wait()

    async def _is_ready(self):
        assert self._processes["kube-apiserver"].returncode is None, f"see {self.directory}/*.log"
        try:
            async with self.api.get("/readyz"):
                return True
        except aiohttp.ClientError:
            return False

    async def _write_credentials(self):
        await run_command(
            *("openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=test"),
            *("-addext", f"subjectAltName=IP:{NODE_IP}"),
            *("-keyout", self.directory / "tls.key", "-out", self.certificate),
        )
        rows = (f"{self._tokens[user]},{user},{user},{group}\n" for user, group in _USERS.items())
        (self.directory / "tokens.csv").write_text("".join(rows))
        for user, token in self._tokens.items():
            self.write_kubeconfig(
                self.directory / f"{user.removeprefix('system:')}.kubeconfig", token
            )

    def write_kubeconfig(self, path, token):
        cluster = {"server": API_URL, "certificate-authority": str(self.certificate)}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        path.write_text(json.dumps(config))
        path.chmod(0o600)
