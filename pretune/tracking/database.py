"""MLflow's SQLite file, where MLflow itself falls short: it must survive a kill while it is made, and a move."""

import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

_ARTIFACTS = "mlflow-artifacts"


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
