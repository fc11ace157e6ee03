"""Most pages of docs/reference, from the declarations and the docstrings beside the code.

`python -m pretune.cli.reference docs/reference` rewrites them, and a test keeps them current.
"""

import ast
import inspect
import re
import sys
import textwrap
from collections.abc import Iterable, Iterator
from dataclasses import fields, is_dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path, PurePosixPath
from typing import Any, get_args, get_type_hints

from typer.core import TyperArgument, TyperOption
from typer.main import get_group

from pretune import api
from pretune.cache import CacheFile
from pretune.cli import app, keys, main
from pretune.cli.keys import Explanation, code, docstring, table
from pretune.cluster.jobs import Job
from pretune.comparing.driver import HeadToHead
from pretune.config.rows import AVERAGE
from pretune.data import benchmarks as catalogue
from pretune.data.benchmarks import BENCHMARKS, Benchmark, download
from pretune.export.driver import Export
from pretune.importing import checkpoint, conversion, layouts, sentences
from pretune.importing.conversion import Imported
from pretune.inference.assessment import Assessment
from pretune.inference.loaded import LoadedPrompt, Word
from pretune.inference.predictions import Prediction
from pretune.labelling import label_file
from pretune.labelling.suggestion import Suggestion
from pretune.model import ensemble, prompt
from pretune.parts.core.registry import BUILT_IN
from pretune.published import tables
from pretune.published.reproduction import Reproduction
from pretune.published.tables import TABLES, PublishedTable
from pretune.report import frames
from pretune.report.loaded import LoadedSearch
from pretune.report.terminal import overview_document
from pretune.search.views import RunResult, SearchResult, Status
from pretune.store import folder
from pretune.store.manifest import Manifest
from pretune.tracking import contents, parent, runs, store
from pretune.training import choosing

_MADE = "<!-- Made by pretune.cli.reference. Edit the declarations and docstrings, not this page. -->"
_DETAILS = {"import": [conversion, checkpoint, layouts, sentences], "label": [label_file]}

# Each heading has some modules of `pretune.parts`. A package stands for all the parts in it.
_HEADINGS = {
    "The context": ["context", "zero_shot"],
    "Training": ["schedule", "balance", "label_smoothing", "average", "class_skipping", "optimizers"],
    "Encoders": ["encoders"],
    "Regularisers": ["regularizers"],
    "Deep prompts": ["deep", "vision"],
    "Class-aware prompts": ["tcp"],
    "Temporal heads": ["temporal"],
    "Fusions": ["fusions"],
    "Heads": ["heads"],
    "Unlabelled images": ["self_training"],
    "Blending": ["blend"],
    "Centring": ["centring"],
    "Class descriptions": ["descriptions"],
    "Tuning": ["tuning"],
}


def with_nested(kinds: Iterable[type]) -> list[type]:
    """Return these dataclasses and all those inside them, each once, and each just after its first holder."""
    found: list[type] = []
    for kind in kinds:
        inner = (each for hint in get_type_hints(kind).values() for each in _dataclasses_in(hint))
        found += [kind, *with_nested(inner)]
    return [*dict.fromkeys(found)]


def link(kind: type) -> str:
    return f"[{kind.__name__}](#{kind.__name__.lower()})"


def described(kind: type) -> Iterator[str]:
    """Refuse a field that has no docstring."""
    texts, hints = _field_docstrings(kind), get_type_hints(kind)
    rows = []
    for field in fields(kind):
        if field.name not in texts:
            raise ValueError(f"{kind.__name__}.{field.name} needs a docstring under it, for the reference page.")
        links = "".join(f" See {link(each)}." for each in _dataclasses_in(hints[field.name]))
        rows.append([code(field.name), texts[field.name] + links])
    yield f"#### {kind.__name__}"
    yield docstring(kind)
    yield table(["Field", "Content"], rows)


def _dataclasses_in(hint: object) -> list[type]:
    if isinstance(hint, type) and is_dataclass(hint):
        return [hint]
    return [each for inner in get_args(hint) for each in _dataclasses_in(inner)]


def _field_docstrings(kind: type) -> dict[str, str]:
    """Python does not keep these, so they are read from the source."""
    [definition] = ast.parse(inspect.getsource(kind)).body
    assert isinstance(definition, ast.ClassDef)
    texts = {}
    for pair in pairwise(definition.body):
        match pair:
            case (ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(value=ast.Constant(value=str(text)))):
                texts[name] = text
    return texts


def benchmarks() -> Iterator[str]:
    yield docstring(catalogue)
    headings = ["Name", "Images", "Classes from", "Train / val / test", "Template", "`--download` fetches"]
    yield table(headings, map(_benchmark_row, BENCHMARKS.values()))
    yield docstring(download)
    yield "You must get these images yourself:"
    yield "\n".join(f"- `{name}` needs {each.by_hand}." for name, each in BENCHMARKS.items() if each.by_hand)


def published_tables() -> Iterator[str]:
    yield docstring(tables)
    rows = (
        [code(name), each.title, each.source, _figures(each), " ".join(each.remarks)] for name, each in TABLES.items()
    )
    yield table(["Table", "What it compares", "Source", "Published figures", "Remarks"], rows)
    for name, each in TABLES.items():
        if each.targets:
            yield f"`{name}` scores on {', '.join(map(code, each.targets))}."


def _benchmark_row(benchmark: Benchmark) -> list[str]:
    files = {"the images": benchmark.archive, "the split file": benchmark.split_download}
    return [
        code(benchmark.name),
        code(str(PurePosixPath(benchmark.folder, benchmark.images))),
        code(benchmark.listing),
        " / ".join(f"{size:,}" for size in benchmark.sizes),
        code(benchmark.template),
        " and ".join(what for what, file in files.items() if file).capitalize() or "Nothing",
    ]


def _figures(published: PublishedTable) -> str:
    with_figures = published.data_with_figures
    names = [name for name in with_figures if name != AVERAGE]
    if AVERAGE in with_figures:
        return "For each data set, and the average" if names else "For the average"
    return f"For {', '.join(map(code, names))}" if names else "None"


def commands() -> Iterator[str]:
    yield "`pretune COMMAND --help` prints the same for one command, and `pretune --version` prints the version."
    yield ", ".join(f"[{name}](#pretune-{name})" for name in sorted(get_group(app).commands)) + "."
    for name, command in get_group(app).commands.items():
        yield f"### pretune {name}"
        prose, _, examples = (command.help or "").partition("\b\n")
        yield prose.strip()
        _heading, _, lines = examples.partition("\n")
        yield f"```sh\n{textwrap.dedent(lines)}\n```"
        shown = (each for each in command.params if isinstance(each, TyperArgument | TyperOption) and not each.hidden)
        yield table(["Argument or flag", "Meaning"], ([code(_usage(each)), _meaning(each)] for each in shown))
        yield from map(docstring, _DETAILS.get(name, []))


def _usage(parameter: TyperArgument | TyperOption) -> str:
    flag = parameter.opts[0] if isinstance(parameter, TyperOption) else ""
    return f"{flag} {parameter.metavar or ''}".strip()


def _meaning(parameter: TyperArgument | TyperOption) -> str:
    sentences = [parameter.help or ""]
    if parameter.required:
        sentences.append("It is required.")
    elif parameter.default:
        sentences.append(f"The default is `{parameter.default}`.")
    if parameter.envvar:
        sentences.append(f"The variable `{parameter.envvar}` stands in for this flag.")
    return " ".join(sentences)


_DOCUMENTS: dict[str, tuple[type, str]] = {
    "train": (RunResult, "One {}."),
    "search": (SearchResult, "One {}."),
    "status FOLDER": (Status, "One {}."),
    "compare": (HeadToHead, "One {}."),
    "label --next N": (Suggestion, "A list of {}."),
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


def stored_formats() -> Iterator[str]:
    yield "### The search folder"
    yield docstring(folder)
    for kind in with_nested([Manifest]):
        if kind not in _PRINTED:
            yield from described(kind)
    yield "### The prompt file"
    yield docstring(prompt)
    yield docstring(ensemble)


def mlflow_names() -> Iterator[str]:
    yield from map(docstring, (parent, contents, runs, store))


def parts() -> Iterator[str]:
    yield "A configuration is a mix of these parts. A shot is a training image, and a view is one augmented copy of it."
    for heading, names in _HEADINGS.items():
        yield f"### {heading}"
        for name in names:
            yield from _described(f"pretune.parts.{name}")
    yield "### Values that are chosen automatically"
    yield docstring(choosing)


def _described(name: str) -> Iterator[str]:
    yield docstring(sys.modules[name])
    members: dict[str, list[str]] = {}
    for part in BUILT_IN.parts:
        if part.__module__.startswith(f"{name}."):
            members.setdefault(part.__module__, []).append(code(f"{part.family}: {part.name}"))
    for module, switches in members.items():
        yield f"#### {' and '.join(switches)}"
        yield docstring(sys.modules[module])


def python() -> Iterator[str]:
    yield (
        "These names are public, with the hooks that [Writing parts](writing-parts.md) lists. Every module is private. "
        "The functions print nothing, and bad input raises `pretune.InputError`."
    )
    for function in (api.run_search, api.run_training, api.load_search, api.load_prompt, api.images_to_label):
        yield from _callable("### pretune.", function)
    for title, kind in (("A loaded prompt", LoadedPrompt), ("A loaded search", LoadedSearch)):
        yield f"### {title}"
        for name, member in vars(kind).items():
            if not name.startswith("_"):
                yield from _callable("#### ", member)
    yield "### Data frames"
    yield docstring(frames)


def _callable(heading: str, member: Any) -> Iterator[str]:
    function: Any = member.fget if isinstance(member, property) else member
    yield heading + function.__name__
    if function is member:
        given = inspect.signature(function).parameters.values()
        bare = [each.replace(annotation=each.empty) for each in given if each.name != "self"]
        yield f"```python\n{function.__name__}{inspect.Signature(bare)}\n```"
    yield docstring(function)


def reference_pages() -> dict[str, str]:
    """Return them by file name. Each is written as a section of one page, and its links are then mended."""
    subjects = {
        "settings": ("Settings", keys.settings()),
        "parameters": ("Parameters", keys.parameters()),
        "methods": ("Methods", keys.methods()),
        "parts": ("Parts", parts()),
        "commands": ("Commands", commands()),
        "python": ("Python", python()),
        "json": ("JSON", json_documents()),
        "benchmarks": ("Benchmarks", [*benchmarks(), "### Published tables", *published_tables()]),
        "stored-formats": ("Stored formats", stored_formats()),
        "mlflow": ("MLflow names", mlflow_names()),
    }
    pages = {
        f"{name}.md": re.sub(r"(?m)^#(#+ )", r"\1", "\n\n".join([f"## {title}", _MADE, *blocks])) + "\n"
        for name, (title, blocks) in subjects.items()
    }
    homes = {  # of two equal headings, the later counts
        heading.lower().replace(" ", "-"): name
        for name, page in pages.items()
        for heading in re.findall(r"(?m)^#+ (.+)$", page)
    }

    def mended(own: str, link: re.Match[str]) -> str:
        return f"]({'' if homes[link[1]] == own else homes[link[1]]}#{link[1]})"

    return {name: re.sub(r"\]\(#(.+?)\)", partial(mended, name), page) for name, page in pages.items()}


if __name__ == "__main__":
    for name, page in reference_pages().items():
        Path(sys.argv[1], name).write_text(page, "utf-8", newline="\n")
