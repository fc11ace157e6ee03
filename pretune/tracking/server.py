"""MLflow's own server, run in this process on loopback, with a front page that brings a view along.

A link to a saved view works once: the page adds the filter to its address, and from then on takes its columns and
charts from the browser's storage. So the front page puts the view there, where it outlasts Reload and Back.
"""

import json
import os
import secrets
import socket
from collections.abc import Callable
from pathlib import Path

from pretune.errors import InputError
from pretune.tracking.store import MLFLOW_ENVIRONMENT
from pretune.tracking.view import View

_HOST = "127.0.0.1"
_USUAL_PORT = 5000
# The user's own changes stay, until the view changes or another server starts.
_SCRIPT = """<script>
((key, stamp, state) => {
    if (localStorage.getItem("pretune-view") !== stamp) {
        localStorage.setItem(key, state);
        localStorage.setItem("pretune-view", stamp);
    }
})(...%s);
</script>"""


def run_server(
    uri: str, experiment_id: str, view: Callable[[], View], port: int | None, ready: Callable[[str], None]
) -> None:
    """Call `ready` with its address, and serve until interrupted. Each load of the page asks for the `view` anew."""
    with _listen(port) as listener:
        os.environ.update(MLFLOW_ENVIRONMENT, MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false")
        import uvicorn  # first, since MLflow checks the Host and Origin of requests only if it is there

        # isort: split
        from mlflow.server import app, fastapi_app, handlers

        handlers.initialize_backend_stores(uri, uri, "mlruns")
        index, start = Path(app.static_folder or "", "index.html").read_text("utf-8"), secrets.token_hex(8)

        def front_page() -> tuple[str, dict[str, str]]:
            script = _script(experiment_id, view(), start)
            return index.replace("</head>", f"{script}</head>", 1), {"Cache-Control": "no-store"}

        [endpoint] = [rule.endpoint for rule in app.url_map.iter_rules() if rule.rule == "/"]
        app.view_functions[endpoint] = front_page
        # Its lifespan would call Docker, to clear away the containers of MLflow's assistant.
        config = uvicorn.Config(fastapi_app.app, lifespan="off", log_level="error", timeout_graceful_shutdown=2)
        ready(f"http://{_HOST}:{listener.getsockname()[1]}")
        uvicorn.Server(config).run([listener])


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
