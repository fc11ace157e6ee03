"""MLflow's own server, run in this process on loopback and behind a login."""

import logging
import os
import socket
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING

from pretune.errors import InputError
from pretune.tracking.store import MLFLOW_ENVIRONMENT

if TYPE_CHECKING:
    from flask import Flask

_HOST = "127.0.0.1"
_USUAL_PORT = 5000


def run_server(uri: str, port: int | None, ready: Callable[[str], None]) -> None:
    """Call `ready` with its secret link, and serve until interrupted."""
    from werkzeug.serving import make_server

    from pretune.tracking.login import QUERY_KEY, Login

    logging.getLogger("werkzeug").setLevel(logging.ERROR)  # it would print every request
    with _listen(port) as listener:
        login = Login(_mlflow_app(uri))
        server = make_server(_HOST, 0, login, threaded=True, fd=listener.fileno())
        ready(f"http://{_HOST}:{server.port}/?{QUERY_KEY}={login.secret}")
        server.serve_forever()
    raise KeyboardInterrupt  # which alone ends the server, and which it swallows


def _mlflow_app(uri: str) -> "Flask":
    """Return what MLflow gives gunicorn. Its default app adds an assistant, which runs commands for any local user."""
    os.environ.update(MLFLOW_ENVIRONMENT, MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false")
    warnings.filterwarnings("ignore", module=r"mlflow\.")  # about its own use of other libraries
    from mlflow.server import app, handlers, is_running_as_server, security

    if not is_running_as_server:  # in which case it would not check the Host and Origin of requests
        security.init_security_middleware(app)
    handlers.initialize_backend_stores(uri, uri, "mlruns")
    return app


def _listen(wanted: int | None) -> socket.socket:
    for port in (_USUAL_PORT, 0) if wanted is None else (wanted,):
        try:
            return socket.create_server((_HOST, port))
        except OSError:
            continue
    raise InputError(f"Port {wanted} is taken or not allowed. Give another --port, or leave it out.")
