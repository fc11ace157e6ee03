"""MLflow's web interface on a search's results, served on loopback."""

import http.client
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from pretune.errors import InputError
from pretune.search.folder import MANIFEST_FILE
from pretune.search.spec import RUNS
from pretune.search.store import DATABASE_FILE, MLFLOW_ENVIRONMENT, connect, folder_uri

_HOST = "127.0.0.1"
_USUAL_PORT = 5000


def find_store(folder: Path | None) -> str:
    """Return the tracking URI of a search folder: the one given, this one, or the latest under `runs`."""
    if folder is None:
        found = [*Path().glob(DATABASE_FILE), *RUNS.glob(f"*/{DATABASE_FILE}")]
        found = [database for database in found if database.with_name(MANIFEST_FILE).exists()]
        if not found:
            raise InputError(f"There is no search here or under {RUNS}/. Give its folder: pretune ui DIR")
        folder = max(found, key=lambda database: database.stat().st_mtime).parent
    if not (folder / DATABASE_FILE).is_file():
        raise InputError(
            f"{folder} has no {DATABASE_FILE}. Give a search's output folder. "
            "If the search ran with --tracking-uri, give the same --tracking-uri here instead."
        )
    return folder_uri(folder.resolve())


def serve(tracking_uri: str, port: int | None, ready: Callable[[str], None]) -> None:
    """Serve until interrupted, and call `ready` with the address of the runs. A server has a UI of its own."""
    if tracking_uri.startswith(("http://", "https://")):
        store = connect(tracking_uri)
        ready(store.page(store.uri))
        return
    port = _free_port(port)
    page = connect(tracking_uri).page(f"http://{_HOST}:{port}")
    # With docker on its PATH, the server would call Docker to clear away containers of its own.
    path = [folder for folder in os.get_exec_path() if not shutil.which("docker", path=folder)]
    environment = os.environ | MLFLOW_ENVIRONMENT
    environment |= {
        "PATH": os.pathsep.join(path),
        "MLFLOW_BACKEND_STORE_URI": tracking_uri,
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    }
    command = [sys.executable, "-m", "mlflow", "server", "--host", _HOST, "--port", str(port), "--workers", "1"]
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen([*command, "--no-serve-artifacts"], env=environment, stdout=log, stderr=log) as server,
    ):
        try:
            while server.poll() is None and not _answers(port):
                time.sleep(0.2)
            if server.poll() is None:
                ready(page)
            server.wait()
        finally:
            server.terminate()
        log.seek(0)
        raise OSError(f"MLflow's server stopped:\n{log.read()[-2000:].decode(errors='replace')}")


def _free_port(wanted: int | None) -> int:
    for port in (_USUAL_PORT, 0) if wanted is None else (wanted,):
        try:
            with socket.create_server((_HOST, port)) as listener:
                return int(listener.getsockname()[1])
        except OSError:
            continue
    raise InputError(f"Port {wanted} is taken or not allowed. Give another --port, or leave it out.")


def _answers(port: int) -> bool:
    try:
        with closing(http.client.HTTPConnection(_HOST, port, timeout=2)) as connection:
            connection.request("GET", "/health")
            return connection.getresponse().status == http.client.OK
    except OSError:
        return False
