"""A Ray cluster, PostgreSQL, S3 and an MLflow server, all on loopback and all ended by the test that started them."""

import json
import os
import secrets
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from processes import Program, free_port, listens

from pretune.cluster.connecting import RAY_ENVIRONMENT
from pretune.paths import PACKAGE

BIN = Path(sys.executable).parent
_STORE_BYTES = 200_000_000


def require_loopback_only():
    routes = Path("/proc/net/route").read_text().splitlines()[1:]
    assert not routes, f"Run these tests without a network, as docs/development.md says. Found: {socket.if_nameindex()}"


def without(folders, command):
    """Return a command that runs as on a machine that lacks these folders."""
    mounts = "".join(f"mount -t tmpfs none {shlex.quote(str(folder))} && " for folder in folders)
    return ["unshare", "--mount", "sh", "-c", f'{mounts}exec "$@"', "-", *command]


class Cluster(ExitStack):
    """A head without cores. No node has pretune, and no worker has the `private` folder."""

    def __init__(self, home, private, token=None):
        super().__init__()
        self.home, self._private, self.nodes = home, private, {}
        home.mkdir(parents=True)
        (home / "ray_bootstrap_config.yaml").write_text("{}")  # or the head asks the clouds' metadata addresses
        self.logs = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="r", dir="/tmp")))
        self.variables = RAY_ENVIRONMENT | {
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": token or secrets.token_hex(16),
            "RAY_TMPDIR": str(self.logs),
            "RAY_worker_niceness": "0",
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        self._port, self._api_port = free_port(), free_port()
        self.address, self.url = f"127.0.0.1:{self._port}", f"http://127.0.0.1:{self._api_port}"

    def start_head(self):
        options = {"port": self._port, "dashboard-port": self._api_port, "dashboard-agent-listen-port": free_port()}
        options |= {"num-cpus": 0, "num-gpus": 0, "resources": '{"TPU": 0}', "object-store-memory": _STORE_BYTES}
        options |= {"min-worker-port": 0, "max-worker-port": 0, "ray-client-server-port": free_port()}
        command = [BIN / "ray", "start", "--head", "--block", *(f"--{key}={value}" for key, value in options.items())]
        head = self._start("head", without([PACKAGE], command))
        head.awaits(lambda: "Ray runtime started" in head.stdout)

    def add_worker(self, name, *, cpus=1, gpus=0, **variables):
        params = {"gcs_address": self.address, "num_cpus": cpus, "num_gpus": gpus, "resources": {"TPU": 0}}
        params |= {"object_store_memory": _STORE_BYTES, "runtime_env_dir_name": f"runtime_{name}"}
        command = [sys.executable, Path(__file__).with_name("node.py"), json.dumps(params)]
        worker = self._start(name, without([PACKAGE, *self._private], command), variables)
        worker.awaits(lambda: "started" in worker.stdout)

    def _start(self, name, command, more=()):
        variables = {key: value for key, value in os.environ.items() if not key.startswith(("PRETUNE", "PYTHONPATH"))}
        variables |= self.variables | {"HOME": str(self.home), "NODE": name, "PATH": f"{BIN}:{os.environ['PATH']}"}
        variables |= dict(more)
        self.nodes[name] = self.enter_context(Program(command, self.home / f"{name}.log", env=variables, cwd="/"))
        return self.nodes[name]


def start_s3(stack, home, buckets):
    """Return the variables that reach it."""
    import boto3

    port = free_port()
    server = Program([BIN / "moto_server", "-H", "127.0.0.1", "-p", port], home / "s3.log")
    stack.enter_context(server).awaits(lambda: listens(port))
    keys = {"aws_access_key_id": "test", "aws_secret_access_key": f"secret-{secrets.token_hex(8)}"}
    client = boto3.client("s3", "us-east-1", endpoint_url=f"http://127.0.0.1:{port}", **keys)
    for bucket in buckets:
        client.create_bucket(Bucket=bucket)
    place = {"AWS_ENDPOINT_URL": client.meta.endpoint_url, "AWS_REGION": "us-east-1"}
    return {name.upper(): value for name, value in keys.items()} | place | {"AWS_EC2_METADATA_DISABLED": "true"}


def start_postgres(stack, home):
    """Return its URI."""
    programs, port = max(Path("/usr/lib/postgresql").glob("*/bin")), free_port()
    user = ["unshare", "--map-user=1000"] if os.getuid() == 0 else []  # it refuses to run as root
    subprocess.run([*user, programs / "initdb", "-N", "-U", "mlflow", home / "pg"], check=True, capture_output=True)
    command = [*user, programs / "postgres", "-D", home / "pg", "-h", "127.0.0.1", "-p", port, "-k", "", "-F"]
    server = stack.enter_context(Program(command, home / "pg.log"))
    server.awaits(lambda: "ready to accept connections" in server.stderr)
    return f"postgresql+psycopg2://mlflow@127.0.0.1:{port}/postgres"


class MlflowServer:
    """It can be killed, and started again at the same address."""

    def __init__(self, home, database, artifacts, variables=None):
        self._home, self._port = home, free_port()
        self.url = f"http://127.0.0.1:{self._port}"
        self._command = [BIN / "mlflow", "server", "--host=127.0.0.1", f"--port={self._port}", "--workers=1"]
        self._command += [f"--backend-store-uri={database}", f"--artifacts-destination={artifacts}"]
        path = [folder for folder in os.get_exec_path() if not shutil.which("docker", path=folder)]
        self._variables = os.environ | (variables or {})
        self._variables |= {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false", "PATH": os.pathsep.join(path)}

    def start(self):
        server = Program(self._command, self._home / "mlflow.log", env=self._variables, cwd=self._home)
        return server.awaits(lambda: listens(self._port))
