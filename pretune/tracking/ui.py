"""MLflow's web interface on a search's runs, served on loopback behind a login, from a store that is made ready.

Only whoever holds the folder's lock writes to its store.
"""

import os
import time
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import urlencode

from pretune.config.definition import RUNS
from pretune.config.settings import EXPERIMENT_VARIABLE
from pretune.decision.search import Search
from pretune.errors import InputError
from pretune.paths import user_path
from pretune.store.folder import MANIFEST_FILE, SearchFolder
from pretune.tracking.parent import find_parent
from pretune.tracking.store import (
    DATABASE_FILE,
    MLFLOW_ENVIRONMENT,
    Store,
    check_own_store,
    connect,
    database_file,
    folder_uri,
    load_mlflow,
    mend_own_store,
    usable,
)
from pretune.tracking.tracker import SearchTracker
from pretune.tracking.view import View

if TYPE_CHECKING:
    from flask import Flask

OPENING_SECONDS = 60.0
"""How long a driver may take from saving its manifest to opening MLflow."""
_POLL_SECONDS = 0.5

_USUAL_PORT = 5000


def prepare(path: Path, note: Callable[[str], None]) -> str:
    """Return its URI once it holds the search: from the driver if one is running, and otherwise from the records."""
    folder, uri = SearchFolder(path), folder_uri(path)
    if not (path / ".lock").exists():
        Search.open(path)  # which refuses any other folder, before a lock is left in it
    if not os.access(path, os.W_OK):
        return uri
    check_own_store("pretune ui", path)
    load_mlflow()  # now, so that the lock is held only briefly
    deadline, has_waited = time.monotonic() + OPENING_SECONDS, False
    while not (_brought_up_to_date(folder, note) or _holds_search(path)):
        if not SearchFolder.latest(path).manifest():  # the driver is still encoding its images
            deadline = time.monotonic() + OPENING_SECONDS
        if time.monotonic() > deadline:
            raise InputError(
                f"The search in {path} is running, but not logging there. Give the --tracking-uri that it has, "
                "or if it has none, try again once it trains."
            )
        if not has_waited:
            note("Waiting for the search to open MLflow. If it has a --tracking-uri, give the same one here.")
            has_waited = True
        time.sleep(_POLL_SECONDS)
    return uri


def _brought_up_to_date(folder: SearchFolder, note: Callable[[str], None]) -> bool:
    """Log what the store lacks, unless a driver is running. That is everything, if the search had a server."""
    with ExitStack() as stack:
        try:
            stack.enter_context(folder.locked())
        except InputError:
            return False
        search, uri = Search.open(folder.path), folder_uri(folder.path)
        mend_own_store(folder.path, note)
        store = connect(uri)
        with usable(uri):
            parent = find_parent(store, search.manifest)
            status = parent.info.status if parent else "FINISHED"
            ended = [run for run in search.runs if run.state != "running"]
            is_cut_short = status == "RUNNING" or len(ended) < len(search.runs)
            tracker = SearchTracker(store, search)
            for run in ended:
                tracker.log(run)
            tracker.close(search, "KILLED" if is_cut_short else status)
    return True


def _holds_search(path: Path) -> bool:
    manifest, uri = SearchFolder.latest(path).manifest(), folder_uri(path)
    if not (manifest and (path / DATABASE_FILE).is_file()):
        return False
    store = connect(uri)
    with usable(uri):
        return find_parent(store, manifest) is not None


def run_server(uri: str, port: int | None, ready: Callable[[str], None]) -> None:
    """Call `ready` with its secret link, and serve until interrupted."""
    from pretune.loopback import listen, serve_behind_login

    with listen(port, _USUAL_PORT) as listener:
        serve_behind_login(_mlflow_app(uri), listener, ready)


def _mlflow_app(uri: str) -> "Flask":
    """Return what MLflow gives gunicorn. Its default app adds an assistant, which runs commands for any local user."""
    os.environ.update(MLFLOW_ENVIRONMENT, MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false")
    warnings.filterwarnings("ignore", module=r"mlflow\.")  # about its own use of other libraries
    from mlflow.server import app, handlers, is_running_as_server, security

    if not is_running_as_server:  # in which case it would not check the Host and Origin of requests
        security.init_security_middleware(app)
    handlers.initialize_backend_stores(uri, uri, "mlruns")
    return app


def serve(
    folder: Path | None,
    tracking_uri: str | None,
    port: int | None,
    ready: Callable[[str], None],
    note: Callable[[str], None] = lambda _: None,
    experiment: str | None = None,
) -> None:
    """Call `ready` with the address of the runs, and serve until interrupted. A tracking server has a UI of its own.

    Given a store alone, show all its searches. Given neither, show the latest search.
    """
    folder = folder and user_path(folder)
    if not tracking_uri:
        folder = folder or user_path(_latest_folder())
        tracking_uri, experiment = prepare(folder, note), None
    elif not experiment:
        experiment = Search.open(folder).settings.experiment if folder else os.environ.get(EXPERIMENT_VARIABLE)
    if (database := database_file(tracking_uri)) and not database.is_file():
        raise InputError(f"There is no MLflow database at {database}. Give the --tracking-uri that the search had.")
    store = connect(tracking_uri, experiment)
    # MLflow drops the link's choice of pages at the first click on a run. Only its own switch makes that choice last.
    note("If a run's page has the sidebar for GenAI, press 'Model training' there. The browser remembers it.")
    page = _page(store, _saved(store, _view(store, folder), note))
    if tracking_uri.startswith(("http://", "https://")):
        ready(f"{store.uri.rstrip('/')}/{page}")
    else:
        run_server(tracking_uri, port, lambda address: ready(address + page))


def _latest_folder() -> Path:
    found = [*Path().glob(DATABASE_FILE), *RUNS.glob(f"*/{DATABASE_FILE}")]
    found = [database for database in found if database.with_name(MANIFEST_FILE).exists()]
    if not found:
        raise InputError(f"There is no search here or under {RUNS}/. Give its folder: pretune ui DIR")
    return max(found, key=lambda database: database.stat().st_mtime).parent


def _view(store: Store, folder: Path | None) -> View:
    if folder is None:
        with usable(store.uri):
            return View.of_store(store)
    search = Search.open(folder)
    with usable(store.uri):
        parent = find_parent(store, search.manifest)
    if parent is None:
        raise InputError(
            f"MLflow at {store.uri} does not hold the search in {search.folder.path}. Give the --tracking-uri that "
            "it ran with, or none by flag or variable. Or run it again with this store, which logs its runs without "
            "retraining them."
        )
    return View.of_search(search, parent.info.run_id)


def _saved(store: Store, view: View, note: Callable[[str], None]) -> dict[str, str]:
    """Return the query of a link. Only a saved view can name columns and charts."""
    if not view.layout:
        return view.rows
    try:
        view.save(store)
    except Exception:  # whoever may only read the store still gets the right runs
        return view.rows
    note(
        "Press 'Override saved view' above the list of runs, or MLflow drops its columns and charts on Reload and Back."
    )
    return {"viewStateShareKey": view.key}


def _page(store: Store, query: dict[str, str]) -> str:
    return f"#/experiments/{store.experiment_id}/runs?{urlencode({'workflowType': 'machine_learning'} | query)}"
