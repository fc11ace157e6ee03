"""MLflow's own server, run in this process on loopback and behind a login, with a front page that brings a view along.

A link to a saved view works once: the page adds the filter to its address, and from then on takes its columns and
charts from the browser's storage. So the front page puts the view there, where it outlasts Reload and Back.
"""

import json
import logging
import os
import secrets
import socket
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from pretune.errors import InputError
from pretune.tracking.store import MLFLOW_ENVIRONMENT
from pretune.tracking.view import View

if TYPE_CHECKING:
    from flask import Flask

_HOST = "127.0.0.1"
_USUAL_PORT = 5000
# The secret leaves the address bar, since the cookie now has it. The user's own changes stay, until the view changes
# or another server starts. The assistant's panel, which would take a quarter of the page, stays shut.
_SCRIPT = """<script>
history.replaceState(null, "", location.pathname + location.hash);
((key, stamp, state) => {
    if (localStorage.getItem("pretune-view") !== stamp) {
        localStorage.setItem(key, state);
        localStorage.setItem("pretune-view", stamp);
        localStorage.setItem("mlflow.assistant.fab.autoOpenedOnFirstLoad_v1", "true");
        localStorage.setItem("mlflow.assistant.panelOpen_v1", "false");
    }
})(...%s);
</script>"""


def run_server(
    uri: str, experiment_id: str, view: Callable[[], View], port: int | None, ready: Callable[[str], None]
) -> None:
    """Call `ready` with its secret link, and serve until interrupted. Each page load asks for the `view` anew."""
    from werkzeug.serving import make_server

    from pretune.tracking.login import QUERY_KEY, Login

    logging.getLogger("werkzeug").setLevel(logging.ERROR)  # it would print every request
    with _listen(port) as listener:
        app = _mlflow_app(uri)
        _replace_front_page(app, experiment_id, view)
        login = Login(app)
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


def _replace_front_page(app: "Flask", experiment_id: str, view: Callable[[], View]) -> None:
    index = Path(app.static_folder or "", "index.html").read_text("utf-8")
    start = secrets.token_hex(8)

    def front_page() -> tuple[str, dict[str, str]]:
        script = _script(experiment_id, view(), start)
        return index.replace("</head>", f"{script}</head>", 1), {"Cache-Control": "no-store"}

    [endpoint] = [rule.endpoint for rule in app.url_map.iter_rules() if rule.rule == "/"]
    app.view_functions[endpoint] = front_page


def _script(experiment_id: str, view: View, start: str) -> str:
    key = f"MLflowLocalStorage-1.1-ExperimentPage-{json.dumps([experiment_id])}-ReactComponentState"
    arguments = json.dumps([key, f"{start}-{view.key}", view.state])
    return _SCRIPT % arguments.replace("<", "\\u003c")


def _listen(wanted: int | None) -> socket.socket:
    for port in (_USUAL_PORT, 0) if wanted is None else (wanted,):
        try:
            return socket.create_server((_HOST, port))
        except OSError:
            continue
    raise InputError(f"Port {wanted} is taken or not allowed. Give another --port, or leave it out.")
