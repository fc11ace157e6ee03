"""What `pretune check KEY` says about a setting or a parameter."""

import shlex
import textwrap
from dataclasses import dataclass

from pretune.cli.reference.examples import example_of
from pretune.config.definition import Definition
from pretune.config.keys import PARAMETER_PREFIX, SETTING_PREFIX, advice_for, as_setting, key_of, keyed
from pretune.config.settings import SETTINGS
from pretune.errors import InputError
from pretune.features.variant import VARIED
from pretune.kinds import spell
from pretune.parts.core.registry import BUILT_IN, Registry
from pretune.parts.presets import PRESETS

_WIDTH, _LABEL_WIDTH = 100, 16
_OF_THE_FILE = {
    "extends": "It names another search file to start from, as in 'extends: encoders'.",
    "parameters": "The parameters are written under it, and 'pretune search --help' lists them.",
}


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
    return Explanation(
        name,
        "setting" if key in SETTINGS else "parameter",
        declared.help,
        str(declared.kind),
        default,
        _applies(key, registry),
        {each["method"]: spell(each[key]) for each in presets if each.get(key, declared.default) != declared.default},
        " ".join(f"--set {shlex.quote(f'{each}={value}')}" for each, value in typed.items()),
        _as_file(example),
        _value_in(definition, key) if definition else None,
    )


def _applies(key: str, registry: Registry) -> str:
    if key not in SETTINGS:
        needs = registry.parameters[key.removeprefix(PARAMETER_PREFIX)].when.text
        return f"it needs {needs}" if needs else "always"
    if key in VARIED:
        return "to the whole search, unless it is a list"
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
    values = dict.fromkeys(params[name] for params in definition.space.corners() if name in params)
    if not values:
        return "it applies to no trial"
    defaults = " or ".join(spell(value) for value in values if value is not None)
    return f"not set, so it takes {defaults or 'its default'}"
