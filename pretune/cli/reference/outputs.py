"""What pretune prints, stores and logs, from the docstrings beside the code that does so."""

from collections.abc import Iterator

from pretune.analysis import frames
from pretune.cache import CacheFile
from pretune.cli import main
from pretune.cli.reference.explanation import Explanation
from pretune.cli.reference.fields import described, link, with_nested
from pretune.cli.reference.markdown import code, docstring, table
from pretune.cluster.jobs import Job
from pretune.comparing.driver import HeadToHead
from pretune.export.driver import Export
from pretune.importing.conversion import Imported
from pretune.inference.assessment import Assessment
from pretune.inference.nearest import Word
from pretune.inference.predictions import Prediction
from pretune.model import saved
from pretune.published.reproduction import Reproduction
from pretune.report.overview import overview_document
from pretune.search.results import RunResult, SearchResult
from pretune.search.status import Status
from pretune.store import folder
from pretune.store.manifest import Manifest
from pretune.tracking import contents, parent, runs, store

_DOCUMENTS: dict[str, tuple[type, str]] = {
    "train": (RunResult, "One {}."),
    "search": (SearchResult, "One {}."),
    "status FOLDER": (Status, "One {}."),
    "compare": (HeadToHead, "One {}."),
    "predict": (Prediction, "A list of {}, each with the path of its `image`. `--jsonl` prints each on a line."),
    "evaluate": (Assessment, "One {}."),
    "explain": (Word, "For each vector of the context, a list of {}."),
    "export": (Export, "One {}."),
    "import": (Imported, "One {}."),
    "reproduce": (Reproduction, "One {}. Without a table, it is a map from each table's name to its title."),
    "submit": (Job, "One {}."),
    "status JOB": (Job, "One {}. Without a job, it is a list of them."),
    "stop": (Job, "One {}."),
    "cache": (CacheFile, "A list of {}."),
    "check KEY": (Explanation, "A list of {}: one for the key, and one for each key inside it."),
}
_PRINTED = with_nested(kind for kind, _ in _DOCUMENTS.values())


def json_documents() -> Iterator[str]:
    yield (
        "`--json` puts one document on standard output. Progress always goes to standard error. What does not exist "
        "is `null`. In Python, results have the same fields as attributes."
    )
    rows = [[code(command), shape.format(link(kind))] for command, (kind, shape) in _DOCUMENTS.items()]
    rows += [["`check`", "The search file, with every setting spelled out."], ["`data`", "The fields below."]]
    yield table(["Command", "What it prints"], rows)
    yield docstring(overview_document)
    yield "### Exit status"
    yield docstring(main)
    yield "### Fields"
    for kind in _PRINTED:
        yield from described(kind)
    yield "### Data frames"
    yield docstring(frames)


def stored_formats() -> Iterator[str]:
    yield "### The search folder"
    yield docstring(folder)
    for kind in with_nested([Manifest]):
        if kind not in _PRINTED:
            yield from described(kind)
    yield "### The prompt file"
    yield docstring(saved)


def mlflow_names() -> Iterator[str]:
    yield from map(docstring, (parent, contents, runs, store))
