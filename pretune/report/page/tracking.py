"""A report's files as artifacts of the search's parent run. The user's images leave the folder only if they ask."""

import re
from pathlib import Path

from pretune.decision.search import Search
from pretune.errors import InputError, cause_of
from pretune.observer import Observer
from pretune.report.page.destination import PAGE_FILE
from pretune.tracking.database import artifact_root, is_own
from pretune.tracking.parent import find_parent
from pretune.tracking.store import DATABASE_FILE, EXPERIMENT, connect, database_file, folder_uri, without_password

# The template puts these marks around each gallery. No user's text can imitate them, since it is escaped.
_GALLERY = re.compile(r"<!-- images -->.*?<!-- end of images -->", re.DOTALL)
_LEFT_OUT = '<p class="quiet">The images are left out of this copy. <code>--upload-images</code> includes them.</p>'


def log_report(
    search: Search,
    files: list[Path],
    tracking_uri: str | None,
    observer: Observer,
    *,
    upload_images: bool = False,
) -> str | None:
    """Return the run's id. The files are already written, so whatever goes wrong is only noted."""
    try:
        return _log(search, files, tracking_uri, observer, upload_images)
    except Exception as error:  # MLflow passes on whatever its drivers raise
        observer.note(f"The report was not logged to MLflow. {without_password(cause_of(error))}.")
        return None


def _log(search: Search, files: list[Path], tracking_uri: str | None, observer: Observer, upload_images: bool) -> str:
    folder = search.folder.path.resolve()
    uri, remedy = tracking_uri or folder_uri(folder), "Give the --tracking-uri that the search ran with, if any"
    # Connecting would create the database, or add an experiment to another's.
    if (database := database_file(uri)) and not database.is_file():
        raise InputError(f"There is no {database}. {remedy}")
    if not tracking_uri and not is_own(folder / DATABASE_FILE, EXPERIMENT):
        raise InputError(f"{database} is damaged, or is not pretune's. {remedy}")
    observer.stage("Opening MLflow")
    store = connect(uri)
    if not (parent := find_parent(store, search.manifest)):
        raise InputError(f"{store.uri} has no run of this search. {remedy}")
    run_id: str = parent.info.run_id
    with_images = upload_images or _stays_in(folder, database, parent.info.artifact_uri)
    for file in files:
        if file.name == PAGE_FILE and not with_images:
            page = _without_images(file.read_text("utf-8"), observer)
            store.client.log_text(run_id, page, f"report/{PAGE_FILE}")
        else:
            store.client.log_artifact(run_id, str(file), "report")
    return run_id


def _stays_in(folder: Path, database: Path | None, artifact_uri: str) -> bool:
    """Tell whether the store is the folder's own, and keeps the run's artifacts there too."""
    if database is None or database.resolve() != folder / DATABASE_FILE:
        return False
    return artifact_uri.startswith(f"{artifact_root(database)}/")


def _without_images(page: str, observer: Observer) -> str:
    page, galleries = _GALLERY.subn(_LEFT_OUT, page)
    if galleries:
        observer.note("MLflow gets the page without your images. To send those too, add --upload-images.")
    return page
