"""The reference of settings, parameters and methods, made from their declarations.

`python -m pretune.report.reference > docs/reference.md` rewrites the page, and a test keeps it current.
"""

from collections.abc import Iterable, Iterator

from pretune.config.settings import SETTINGS
from pretune.kinds import Value, spell
from pretune.parts.core.parameter import PROMPTED, TRAINED
from pretune.parts.core.registry import BUILT_IN
from pretune.parts.presets import PRESETS

_PRESET_COLUMNS = (
    "context_length",
    "encoder",
    "fusion",
    "depth",
    "vision",
    "regularizer",
    "head",
    "optimizer",
    "lr",
    "epochs",
    "batch_size",
)


def help_text() -> str:
    """Return the keys of `--set`, for the end of `--help`."""
    lines = ["Settings, for --set or the top of a search file:"]
    lines += [f"{key}: {setting.kind}" for key, setting in SETTINGS.items()]
    parameters = ["Parameters, for --set or under 'parameters:':"]
    for name, parameter in BUILT_IN.parameters.items():
        needs = (
            f" (needs {parameter.when.text})" if parameter.when.text not in ("", TRAINED.text, PROMPTED.text) else ""
        )
        parameters.append(f"{name}: {parameter.kind}{needs}")
    # A paragraph that starts with \b is not re-wrapped.
    return "\n\n".join("\b\n" + "\n  ".join(paragraph) for paragraph in (lines, parameters))


def page() -> str:
    settings = ([f"`{key}`", str(each.kind), _code(each.default), each.help] for key, each in SETTINGS.items())
    parameters = (
        [f"`{name}`", str(each.kind), "" if callable(each.default) else _code(each.default), each.when.text, each.help]
        for name, each in BUILT_IN.parameters.items()
    )
    methods = (
        [f"`{method}`", *(_code(BUILT_IN.configure({"method": method}).get(name)) for name in _PRESET_COLUMNS)]
        for method in PRESETS
    )
    lines = [
        "# Settings and parameters\n",
        "<!-- Made by `python -m pretune.report.reference`. Edit the declarations, not this page. -->\n",
        "[The search file](search-file.md) explains how to write these.\n",
        "## Settings\n",
        *_table(["Key", "Values", "Default", "Meaning"], settings),
        "\n## Parameters\n",
        *_table(["Key", "Values", "Default", "Needs", "Meaning"], parameters),
        "\n## Methods\n",
        "A method replaces these defaults with its published values. Any parameter that you give overrides them.\n",
        *_table(["Method", *(f"`{name}`" for name in _PRESET_COLUMNS)], methods),
    ]
    return "\n".join(lines)


def _table(headings: list[str], rows: Iterable[list[str]]) -> Iterator[str]:
    for row in (headings, ["---"] * len(headings), *rows):
        yield f"| {' | '.join(row)} |"


def _code(value: Value | None) -> str:
    return "" if value is None else f"`{spell(value)}`"


if __name__ == "__main__":
    print(page())
