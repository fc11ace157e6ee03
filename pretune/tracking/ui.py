"""MLflow's web interface on a search's runs, whether it has ended or is still running."""

from collections.abc import Callable
from pathlib import Path
from urllib.parse import urlencode

from pretune.config.definition import RUNS
from pretune.decision.search import Search
from pretune.errors import InputError
from pretune.paths import user_path
from pretune.store.folder import MANIFEST_FILE
from pretune.tracking import own_store
from pretune.tracking.parent import find_parent
from pretune.tracking.server import run_server
from pretune.tracking.store import DATABASE_FILE, Store, connect, database_file, usable
from pretune.tracking.view import View


def serve(
    folder: Path | None,
    tracking_uri: str | None,
    port: int | None,
    ready: Callable[[str], None],
    note: Callable[[str], None] = lambda _: None,
) -> None:
    """Call `ready` with the address of the runs, and serve until interrupted. A tracking server has a UI of its own.

    Given a store alone, show all its searches. Given neither, show the latest search.
    """
    folder = folder and user_path(folder)
    if not tracking_uri:
        folder = folder or user_path(_latest_folder())
        tracking_uri = own_store.prepare(folder, note)
    if (database := database_file(tracking_uri)) and not database.is_file():
        raise InputError(f"There is no MLflow database at {database}. Give the --tracking-uri that the search had.")
    store = connect(tracking_uri)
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
            "it ran with, or run it again with this store, which logs its runs without retraining them."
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
    note("Press 'Override saved view' on that page, or MLflow drops its columns and charts on Reload and Back.")
    return {"viewStateShareKey": view.key}


def _page(store: Store, query: dict[str, str]) -> str:
    return f"#/experiments/{store.experiment_id}/runs?{urlencode({'workflowType': 'machine_learning'} | query)}"
