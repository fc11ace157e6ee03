"""The lists of settings, parameters and methods."""

from collections.abc import Iterator

from pretune.cli.reference.markdown import code, docstring, table
from pretune.config.settings import SETTINGS
from pretune.parts import presets
from pretune.parts.core.parameter import PROMPTED, TRAINED
from pretune.parts.core.registry import BUILT_IN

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
    lists = "\n\n".join("\b\n" + "\n  ".join(paragraph) for paragraph in (lines, parameters))
    return lists + "\n\n'pretune check KEY' explains any of these."


def settings() -> Iterator[str]:
    yield (
        "A setting is the same for all the trials of a search. Write it at the top of a search file, or give it as "
        "`--set KEY=VALUE`. In a file, a key with a dot is a map, as in `asha: {reduction: 3}`."
    )
    rows = ([code(key), str(each.kind), code(each.default), each.help] for key, each in SETTINGS.items())
    yield table(["Key", "Values", "Default", "Meaning"], rows)


def parameters() -> Iterator[str]:
    yield (
        "A parameter may differ from trial to trial. Write it under `parameters:` in a search file, or give it as "
        "`--set KEY=VALUE`. One value fixes it, and a list or a range is searched. A [method](#methods) may replace "
        "the default."
    )
    rows = (
        [code(name), str(each.kind), "" if callable(each.default) else code(each.default), each.when.text, each.help]
        for name, each in BUILT_IN.parameters.items()
    )
    yield table(["Key", "Values", "Default", "Needs", "Meaning"], rows)


def methods() -> Iterator[str]:
    yield docstring(presets)
    yield "The counts of trained parameters are for CLIP ViT-B/16, and videos of 8 frames. Widths follow the backbone."
    about = ([code(method), *presets.ABOUT[method]] for method in presets.PRESETS)
    yield table(["Method", "What it is", "Trained parameters", "Source"], about)
    yield (
        "These are each method's main values. A blank means that the parameter does not apply or, for "
        "`context_length`, that the phrase decides. `pretune check KEY` gives the methods' values of any other."
    )
    configured = (BUILT_IN.configure({"method": method}) for method in presets.PRESETS)
    rows = ([code(params.get(name)) for name in ("method", *_PRESET_COLUMNS)] for params in configured)
    yield table(["Method", *map(code, _PRESET_COLUMNS)], rows)
