"""The whole of docs/reference.md."""

from pretune.cli.reference import catalogues, keys, outputs
from pretune.cli.reference.commands import commands
from pretune.cli.reference.parts import parts


def reference_page() -> str:
    sections = {
        "Settings": ("what is the same for all the trials of a search", keys.settings()),
        "Parameters": ("what a search can vary", keys.parameters()),
        "Methods": ("the presets, with their papers and their sizes", keys.methods()),
        "Parts": ("each formula and limit, and each departure from its paper", parts()),
        "Commands": ("every flag, with examples", commands()),
        "Benchmarks": ("their names, folders and downloads", catalogues.benchmarks()),
        "Published tables": ("what `pretune reproduce` runs", catalogues.published_tables()),
        "JSON": ("exit statuses, the fields of `--json`, and data frames", outputs.json_documents()),
        "Stored formats": ("the search folder and the prompt file", outputs.stored_formats()),
        "MLflow names": ("the metrics, tags and artifacts that are logged", outputs.mlflow_names()),
    }
    contents = (f"- [{name}](#{name.lower().replace(' ', '-')}): {about}." for name, (about, _) in sections.items())
    blocks = [
        "# Reference",
        "<!-- Made by `python -m pretune.cli.reference`. Edit the declarations and docstrings, not this page. -->",
        "This page is for looking things up. In a terminal, `pretune check KEY` explains one setting or parameter.",
        "\n".join(contents),
    ]
    for name, (_, section) in sections.items():
        blocks += [f"## {name}", *section]
    return "\n\n".join(blocks) + "\n"
