"""Runs are logged to the first of `--tracking-uri`, `PRETUNE_TRACKING_URI` and `MLFLOW_TRACKING_URI` that is set, or
else to the search's own `mlflow.db`. Their experiment is `pretune`, unless the setting `experiment` names another.

A search's folder can be moved together with its store. That store cannot lie in a path with a `?` or a `%` escape.
"""

import logging
import os
import re
import sqlite3
import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from pretune.errors import InputError, cause_of
from pretune.ownership import check_replaceable
from pretune.paths import set_aside
from pretune.store.folder import MANIFEST_FILE

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Experiment

_ARTIFACTS = "mlflow-artifacts"

EXPERIMENT = "pretune"
DATABASE_FILE = "mlflow.db"
TRACKING_VARIABLE = "PRETUNE_TRACKING_URI"
_MLFLOW_VARIABLE = "MLFLOW_TRACKING_URI"
_SQLITE = "sqlite:///"

MLFLOW_ENVIRONMENT = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    # By default one call to a server that is down takes four minutes to fail.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "2",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "20",
}


def artifact_root(database: Path) -> str:
    """MLflow would put the artifacts under the working folder, wherever the database is."""
    return database.with_name(_ARTIFACTS).as_uri()


def is_own(database: Path, experiment: str) -> bool:
    """Tell whether it is a store with pretune's experiment, or one that a kill left without anything in it."""
    with closing(sqlite3.connect(database, timeout=60)) as connection:
        try:
            names = {name for (name,) in connection.execute("SELECT name FROM experiments")}
            has_runs = connection.execute("SELECT 1 FROM runs LIMIT 1").fetchone() is not None
        except sqlite3.DatabaseError:
            return False
    return experiment in names or (names <= {"Default"} and not has_runs)


def is_damaged(database: Path) -> bool:
    """One that is only busy is not, nor is one that another program has made."""
    try:
        with closing(sqlite3.connect(database, timeout=60)) as connection:
            has_tables = connection.execute("SELECT 1 FROM sqlite_master").fetchone() is not None
            return not has_tables or connection.execute("PRAGMA quick_check").fetchone() != ("ok",)
    except sqlite3.DatabaseError as error:
        return error.sqlite_errorname.startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB"))


def mend_own_store(folder: Path, note: Callable[[str], None]) -> None:
    """Only whoever holds the folder's lock may."""
    database = folder / DATABASE_FILE
    if database.is_file() and is_damaged(database):
        kept = set_aside(database)
        note(f"{database} is damaged, so it is made again from the records. The old file is {kept.name}.")


def create(database: Path) -> None:
    """Building the tables takes seconds and is no transaction, so it is done under another name."""
    from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

    database.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(".partial", ".mlflow.", database.parent) as folder:
        partial = Path(folder, database.name)
        SqlAlchemyStore(f"sqlite:///{partial}", artifact_root(database)).engine.dispose()
        if not database.exists():  # another search may have been quicker
            partial.rename(database)


def relocate(database: Path, experiment: str) -> None:
    """MLflow knows artifacts by absolute paths. If they have moved along with the database, tell it."""
    if not database.with_name(_ARTIFACTS).is_dir():
        return
    with closing(sqlite3.connect(database, timeout=60)) as connection, connection:
        found = connection.execute(
            "SELECT experiment_id, artifact_location FROM experiments WHERE name = ?", (experiment,)
        ).fetchone()
        (number, old), new = found or (None, ""), artifact_root(database)
        if old != new and old.startswith("file:") and old.endswith(f"/{_ARTIFACTS}"):
            connection.execute("UPDATE experiments SET artifact_location = ? WHERE experiment_id = ?", (new, number))
            connection.execute(
                "UPDATE runs SET artifact_uri = replace(artifact_uri, ?, ?) WHERE experiment_id = ?", (old, new, number)
            )


class OutageError(InputError):
    """A tracking server does not answer, or fails by its own fault. It may come back."""


@dataclass(frozen=True)
class Store:
    """A connection to MLflow, and the experiment there that holds pretune's runs."""

    client: "MlflowClient"
    uri: str
    """Without any password, so it may be shown."""
    experiment_id: str
    file_faults: list[str] = field(default_factory=list)
    """Why its artifact store took no file. While it has any, no more are tried, since each may take a minute."""


def named_uri(typed: str | None) -> str | None:
    """Return the store that the user has named, here or in a variable.

    MLflow's own may hold a folder, for its older kind of store. That cannot be used, and so names none.
    """
    of_mlflow = os.environ.get(_MLFLOW_VARIABLE, "")
    return typed or os.environ.get(TRACKING_VARIABLE) or (of_mlflow if _is_address(of_mlflow) else None)


def _is_address(uri: str) -> bool:
    return uri == "databricks" or ("://" in uri and not uri.startswith("file:"))


def folder_uri(folder: Path) -> str:
    if found := re.search(r"\?|%[0-9a-fA-F]{2}", str(folder)):
        raise InputError(
            f"MLflow would misread the '{found[0]}' in {folder}, and put its database elsewhere. Use a path without it."
        )
    return f"{_SQLITE}{folder / DATABASE_FILE}"


def destination(uri: str, experiment: str | None) -> str:
    return f"Runs go to MLflow at {shown_uri(uri)}, in the experiment '{experiment or EXPERIMENT}'"


def check_own_store(writer: str, folder: Path) -> None:
    """MLflow's own default has the same name, so a user's store may well lie in the folder."""
    remedy = "name a store with --tracking-uri"

    def is_ours(file: Path) -> bool:
        return is_own(file, EXPERIMENT) or ((folder / MANIFEST_FILE).exists() and is_damaged(file))

    check_replaceable(writer, folder, [folder / DATABASE_FILE], is_ours, remedy)


def database_file(uri: str) -> Path | None:
    return Path(uri.removeprefix(_SQLITE)).absolute() if uri.startswith(_SQLITE) else None


def shown_uri(uri: str) -> str:
    if not _is_address(uri):
        raise InputError(
            "--tracking-uri is no address. Give a server as http://HOST:PORT, or a file as sqlite:///PATH."
        )
    file = database_file(uri)
    return f"{_SQLITE}{file}" if file else without_password(uri)


def without_password(text: str) -> str:
    text = re.sub(r"(://[^/:@\s]*):\S*@", r"\1@", text)
    return re.sub(r"(?i)([?&]\w*(?:password|passwd|pwd|token)=)[^&\s]*", r"\1", text)


@contextmanager
def usable(uri: str) -> Iterator[None]:
    """Turn a failure in the first calls to a store into a message. MLflow passes on whatever its drivers raise."""
    try:
        yield
    except Exception as error:
        remedy = "Check the address and that the server is running, or name no store, by flag or variable"
        if uri.startswith(_SQLITE):
            remedy = (
                "Check that its folder is writable. If the file is damaged, move it away: a search logs its runs again"
            )
        refused = getattr(error, "get_http_status_code", lambda: None)() in (401, 403)
        if refused:
            remedy = "Check MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD, and the server's --allowed-hosts"
        kind = OutageError if uri.startswith(("http://", "https://")) and not refused else InputError
        raise kind(without_password(f"MLflow at {uri} cannot be used: {cause_of(error)}. {remedy}.")) from error


def quieten_mlflow() -> None:
    """MLflow reads some of these when it is imported."""
    for name, value in MLFLOW_ENVIRONMENT.items():
        os.environ.setdefault(name, value)


def load_mlflow() -> type["MlflowClient"]:
    """Importing it takes seconds."""
    quieten_mlflow()
    from mlflow import MlflowClient

    logging.getLogger("mlflow").setLevel(logging.CRITICAL)  # it logs, with a traceback, what it then raises
    return MlflowClient


def client_at(uri: str) -> "MlflowClient":
    return load_mlflow()(uri, registry_uri=uri)


def connect(uri: str, name: str | None = None) -> Store:
    """`name` is the experiment's."""
    shown, name = shown_uri(uri), name or EXPERIMENT
    load_mlflow()
    artifacts = None
    with usable(uri):
        if file := database_file(uri):
            uri, artifacts = shown, artifact_root(file)
            relocate(file, name) if file.exists() else create(file)
        client = client_at(uri)
        experiment = client.get_experiment_by_name(name) or _create_experiment(client, name, artifacts)
    if experiment.lifecycle_stage != "active":
        raise InputError(
            f"The experiment '{name}' at {shown} was deleted, which blocks its name. "
            f"Bring it back with: mlflow experiments restore --experiment-id {experiment.experiment_id}"
        )
    return Store(client, shown, experiment.experiment_id)


def _create_experiment(client: "MlflowClient", name: str, artifacts: str | None) -> "Experiment":
    from mlflow.exceptions import MlflowException

    # Without this tag the UI opens on its pages for language-model traces.
    kind = {"mlflow.experimentKind": "custom_model_development"}
    try:
        return client.get_experiment(client.create_experiment(name, artifacts, kind))
    except MlflowException as error:
        is_taken = error.error_code == "RESOURCE_ALREADY_EXISTS"  # another search, or `ui`, was quicker
        if is_taken and (experiment := client.get_experiment_by_name(name)):
            return experiment
        raise
