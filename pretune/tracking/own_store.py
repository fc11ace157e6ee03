"""The store in a search's folder, made ready to be looked at. Only whoever holds the folder's lock writes to it."""

import os
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from pretune.decision.search import Search
from pretune.errors import InputError
from pretune.store.folder import SearchFolder
from pretune.tracking.parent import find_parent
from pretune.tracking.store import DATABASE_FILE, check_own_store, connect, folder_uri, load_mlflow, usable
from pretune.tracking.tracker import SearchTracker

OPENING_SECONDS = 60.0
"""How long a driver may take from saving its manifest to opening MLflow."""
_POLL_SECONDS = 0.5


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
    while not (_brought_up_to_date(folder) or _holds_search(path)):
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


def _brought_up_to_date(folder: SearchFolder) -> bool:
    """Log what the store lacks, unless a driver is running. That is everything, if the search had a server."""
    with ExitStack() as stack:
        try:
            stack.enter_context(folder.locked())
        except InputError:
            return False
        search, uri = Search.open(folder.path), folder_uri(folder.path)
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
