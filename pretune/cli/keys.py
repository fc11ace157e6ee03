"""What is said of each setting, parameter and method, in `--help`, by `pretune check KEY` and on the page."""

import inspect
import shlex
import textwrap
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import combinations

from pretune.config.definition import Definition
from pretune.config.keys import PARAMETER_PREFIX, SETTING_PREFIX, advice_for, as_setting, key_of, keyed
from pretune.config.settings import SETTINGS
from pretune.errors import InputError
from pretune.features.needs import VARIED
from pretune.kinds import Flag, Kind, OneOf, Value, spell
from pretune.parts import presets
from pretune.parts.core.parameter import PROMPTED, TRAINED, ByBenchmark
from pretune.parts.core.registry import BUILT_IN, Registry
from pretune.parts.presets import PRESETS

# For the keys whose declarations give no value worth showing. They are written as in a search file.
_VALUES = {
    "data": "eurosat",
    "backbone": "hf-hub:google/siglip-base-patch16-224",
    "columns.path": "file",
    "columns.label": "species",
    "columns.split": "subset",
    "columns.group": "patient",
    "group_level": "2",
    "test_images": "[cat/1.jpg, dog/7.jpg]",
    "base_classes": "[cat, dog]",
    "class_names": "{n01440764: tench}",
    "descriptions": "about.yaml",
    "unlabelled": "photos",
    "unlabelled_weight": "0.5",
    "test_shots": "50",
    "seeds": "[1, 2, 3]",
    "training_seed": "7",
    "pixel_range": "[0, 4095]",
    "plugins": "[my_encoder.py]",
    "rows": "{CoOp: {method: coop}, PRE: {method: pre}}",
    "published": "{method=pre: {eurosat: [86.2, 64.5, 73.8]}}",
    "reuse": "[my_table]",
    "based_on": "kgcoop",
    "portfolio": "[{method: frozen}, {method: tcp, epochs: 20}]",
    "enqueue": "[{lr: 0.002}]",
    "equal_budget": "encoder",
    "views": "4",
    "time": "10m",
    "members": "5",
    "name_words": "a kind of {}.",
    "unseen_centring": "0.5",
    "equal_time": "10m",
    "max_gflops": "40",
    "resources.cpu": "2",
    "resources.gpu": "0.25",
    "concurrency": "2",
    "time_limit": "2h",
    "experiment": "birds",
    "storage": "s3://my-bucket/searches",
    "context_length": "8",
    "layers": "2",
    "dropout": "0.1",
    "depth": "9",
    "tuning_from": "7",
    "tuning_rate": "0.1",
    "steps_per_shot": "100",
    "total_steps": "1000",
    "blend_trained": "0.25",
    "blend_unseen": "0.5",
    "head_strength": "0.5",
    "tip_sharpness": "5.5",
    "regularizer_weight": "2",
    "template": "a sketch of a {}.",
    "description_weight": "0.3",
    "label_smoothing": "0.1",
}
_BUDGET = {"encoder": "[none, mlp]"}
# What a key needs beyond a parameter's own condition.
_BESIDE = {
    "descriptions": {"blend": "true"},
    "self_training": {"unlabelled": "photos"},
    "unlabelled_weight": {"unlabelled": "photos"},
    "seeds": {"sampler": "grid"},
    "based_on": {"plugins": "[my_method.py]", "method": "my_method"},
    "enqueue": {"lr": "[0.002, 0.02]"},
    "equal_budget": _BUDGET,
    "equal_time": _BUDGET | {"equal_budget": "encoder"},
    "description_weight": {"blend": "true", "descriptions": "about.yaml"},
}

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

_WIDTH, _LABEL_WIDTH = 100, 16
_OF_THE_FILE = {
    "extends": "It names another search file to start from, as in 'extends: encoders'.",
    "parameters": "The parameters are written under it, and 'pretune search --help' lists them.",
}


def table(headings: list[str], rows: Iterable[list[str]]) -> str:
    lines = (headings, ["---"] * len(headings), *([*map(_cell, row)] for row in rows))
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def code(value: Value | None) -> str:
    return "" if value is None else f"`{spell(value)}`"


def docstring(owner: object) -> str:
    return inspect.cleandoc(owner.__doc__ or "")


def _cell(text: str) -> str:
    return " ".join(text.split()).replace("|", r"\|")


def example_of(key: str, registry: Registry) -> dict[str, str]:
    """Return some keys' values as they are typed, with this key's last."""
    name = key.removeprefix(PARAMETER_PREFIX)
    declared = SETTINGS.get(key) or registry.parameters[name]
    others = (each for each in _choices(declared.kind) if each != declared.default)
    value = _VALUES.get(key) or spell(next(others, declared.default))
    beside = _BESIDE.get(key) or ({} if key in SETTINGS else keyed(_switches_for(name, registry)))
    return beside | {key: value}


def _switches_for(name: str, registry: Registry) -> dict[str, str]:
    """Return the fewest choices under which a parameter applies, or none if three are too few."""

    def read_by(name: str) -> Iterator[str]:
        for each in registry.parameters[name].when.reads:
            yield each
            yield from read_by(each)

    switches = sorted(dict.fromkeys(read_by(name)), key=lambda each: each == "method")
    choices = [(each, value) for each in switches for value in _choices(registry.parameters[each].kind)]
    for count in range(4):
        for given in map(dict, combinations(choices, count)):
            if name in registry.configure(given):
                return {key: spell(value) for key, value in given.items()}
    return {}


def _choices(kind: Kind) -> list[Value]:
    if isinstance(kind, OneOf):
        return [*kind.names]
    return [True, False] if isinstance(kind, Flag) else []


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
        "These are each method's main values. A blank means that the parameter does not apply, or that the data or "
        "the phrase decides. `pretune check KEY` gives the methods' values of any other."
    )
    configured = (BUILT_IN.configure({"method": method}) for method in presets.PRESETS)
    rows = ([code(params.get(name)) for name in ("method", *_PRESET_COLUMNS)] for params in configured)
    yield table(["Method", *map(code, _PRESET_COLUMNS)], rows)


@dataclass(frozen=True)
class Explanation:
    """One setting or parameter, explained. All its values are text, written as in a search file."""

    key: str
    """Its name."""
    kind: str
    """This is `setting` or `parameter`."""
    meaning: str
    """What it does."""
    values: str
    """The values that it allows."""
    default: str
    """Its value if neither you nor a method sets it."""
    applies: str
    """When it applies."""
    methods: dict[str, str]
    """The value of each method whose preset changes it."""
    flags: str
    """An example of how to set it on the command line, with any other keys that it needs."""
    in_file: str
    """The same example as the lines of a search file."""
    in_search: str | None
    """Its value in the search that was given, or `null` if none was."""

    def __str__(self) -> str:
        by_value: dict[str, list[str]] = {}
        for method, value in self.methods.items():
            by_value.setdefault(value, []).append(method)
        presets = "; ".join(f"{value} for {', '.join(methods)}" for value, methods in by_value.items())
        facts = {
            "Values": self.values,
            "Default": self.default,
            "Applies": self.applies,
            "Methods": (presets or "no method changes it") if self.kind == "parameter" else None,
            "In this search": self.in_search,
        }
        lines = [textwrap.fill(f"{self.key} is a {self.kind}. {self.meaning}".strip(), _WIDTH), ""]
        for label, text in facts.items():
            if text:
                first = f"{label}:".ljust(_LABEL_WIDTH)
                lines.append(textwrap.fill(text, _WIDTH, initial_indent=first, subsequent_indent=" " * _LABEL_WIDTH))
        lines += ["", "For example, on the command line:", f"  {self.flags}"]
        return "\n".join([*lines, "Or in a search file:", textwrap.indent(self.in_file, "  ")])


def explain_key(typed: str, definition: Definition | None) -> list[Explanation]:
    """Explain a key and, if it is a map such as `asha`, those inside it. A search adds its plugins' parameters."""
    registry = definition.registry if definition else BUILT_IN
    key, known = typed.removeprefix(PARAMETER_PREFIX).removeprefix(SETTING_PREFIX), [*SETTINGS, *registry.parameters]
    found = [each for each in SETTINGS if key in (each, each.partition(".")[0])]
    found += [key_of(key)] if key in registry.parameters else []
    if found:
        return [_explained(each, registry, definition) for each in found]
    if key in _OF_THE_FILE:
        raise InputError(f"{key} is neither a setting nor a parameter, but part of a search file. {_OF_THE_FILE[key]}")
    hint = "" if definition else " For a plugin's parameter, add --space FILE."
    raise InputError(f"{typed}: unknown key. {advice_for(key, known)}{hint}")


def _explained(key: str, registry: Registry, definition: Definition | None) -> Explanation:
    name = key.removeprefix(PARAMETER_PREFIX)
    declared, example = SETTINGS.get(key) or registry.parameters[name], example_of(key, registry)
    typed = {as_setting(each) if each in registry.parameters else each: value for each, value in example.items()}
    if callable(declared.default):
        default = "it depends on other parameters"
    else:
        default = "not set" if declared.default is None else spell(declared.default)
    presets = (registry.configure({"method": method}) for method, preset in PRESETS.items() if key in preset)
    values = {each["method"]: registry.declared_default(key, each) for each in presets if key in each}
    return Explanation(
        name,
        "setting" if key in SETTINGS else "parameter",
        declared.help,
        str(declared.kind),
        default,
        _applies(key, registry),
        {method: _spelt(value) for method, value in values.items() if value != declared.default},
        " ".join(f"--set {shlex.quote(f'{each}={value}')}" for each, value in typed.items()),
        _as_file(example),
        _value_in(definition, key) if definition else None,
    )


def _spelt(value: Value | ByBenchmark) -> str:
    return f"({value})" if isinstance(value, ByBenchmark) else spell(value)


def _applies(key: str, registry: Registry) -> str:
    if key not in SETTINGS:
        needs = registry.parameters[key.removeprefix(PARAMETER_PREFIX)].when.text
        return f"it needs {needs}" if needs else "always"
    if key in VARIED:
        return "to the whole search, unless it is a list"
    if key in ("seeds", "shots", "data"):
        return "to the whole search. Rows and a grid can be resumed with more"
    if key == "plugins":
        return "to the whole search, which redoes the runs that used any code that has changed"
    resumes = "can" if not SETTINGS[key].shapes_results else "cannot"
    return f"to the whole search, which {resumes} be resumed with another value"


def _as_file(example: dict[str, str]) -> str:
    lines = [
        f"{key.replace('.', ': {')}: {value}}}" if "." in key else f"{key}: {value}"
        for key, value in example.items()
        if key in SETTINGS
    ]
    parameters = [
        f"  {key.removeprefix(PARAMETER_PREFIX)}: {value}" for key, value in example.items() if key not in SETTINGS
    ]
    return "\n".join([*lines, "parameters:", *parameters] if parameters else lines)


def _value_in(definition: Definition, key: str) -> str:
    given, name = keyed(definition.space.as_document()), key.removeprefix(PARAMETER_PREFIX)
    if key in given:
        return f"{'searched over' if name in definition.space.searched else 'fixed at'} {spell(given[key])}"
    if key in SETTINGS:
        value = getattr(definition.settings, SETTINGS[key].attribute)
        return "not set" if value is None else spell(value)
    values = dict.fromkeys(params[name] for space in definition.spaces for params in space.corners() if name in params)
    if not values:
        return "it applies to no trial"
    defaults = " or ".join(spell(value) for value in values if value is not None)
    return f"not set, so it takes {defaults or 'its default'}"
