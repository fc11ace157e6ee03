"""A report's files as artifacts of the search's parent run."""

from pathlib import Path

from pretune.errors import InputError, cause_of
from pretune.runs.observer import Observer
from pretune.runs.stored import StoredSearch
from pretune.tracking.parent import find_parent
from pretune.tracking.store import connect, database_file, folder_uri, without_password


def log_report(search: StoredSearch, files: list[Path], tracking_uri: str | None, observer: Observer) -> str | None:
    """Return the run's id. The files are already written, so whatever goes wrong is only noted."""
    try:
        return _log(search, files, tracking_uri, observer)
    except Exception as error:  # MLflow passes on whatever its drivers raise
        observer.note(f"The report was not logged to MLflow. {without_password(cause_of(error))}.")
        return None


def _log(search: StoredSearch, files: list[Path], tracking_uri: str | None, observer: Observer) -> str:
    folder = search.folder.path.resolve()
    uri, remedy = tracking_uri or folder_uri(folder), "Give the --tracking-uri that the search ran with, if any"
    # Connecting would create the database.
    if (database := database_file(uri)) and not database.is_file():
        raise InputError(f"There is no {database}. {remedy}")
    observer.stage("Opening MLflow")
    store = connect(uri)
    if not (parent := find_parent(store, search.manifest)):
        raise InputError(f"{store.uri} has no run of this search. {remedy}")
    run_id: str = parent.info.run_id
    for file in files:
        store.client.log_artifact(run_id, str(file), "report")
    return run_id
