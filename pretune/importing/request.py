"""What the user says about a checkpoint, which records little itself. Importing this imports no torch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from pretune.config.request import load_definition
from pretune.data.classes import Classes, arrange, tidy
from pretune.data.sources import load_dataset
from pretune.errors import InputError
from pretune.kinds import OneOf
from pretune.parts.core.parameter import Params
from pretune.parts.core.registry import BUILT_IN

METHODS = ("coop", "prograd", "kgcoop", "cocoop", "pre", "maple", "ivlp", "promptsrc")
_PARAMETERS, _OF_DATA = ("class_position", "residual", "init"), ("base_classes", "class_names", "columns", "layout")
KEYS = (*_PARAMETERS, *_OF_DATA)


@dataclass(frozen=True)
class ImportRequest:
    """What an import needs to know that the checkpoint does not record."""

    backbone: str
    given: Params
    """Only what the user stated."""
    classes: Classes
    """Empty if the user named none."""


def read_request(
    overrides: Mapping[str, object],
    *,
    backbone: str | None = None,
    method: str | None = None,
    data: str | None = None,
    names: Sequence[str] | None = None,
) -> ImportRequest:
    if others := [key for key in overrides if key.partition(".")[0] not in KEYS]:
        raise InputError(f"import has no use for {', '.join(others)}. --set takes {', '.join(KEYS)}.")
    if data is not None and names is not None:
        raise InputError("--data and --classes both name the classes. Give one of them.")
    of_data = {key: value for key, value in overrides.items() if key.partition(".")[0] in _OF_DATA}
    if of_data and data is None:
        raise InputError(f"{' and '.join(of_data)}: there is no data for this to apply to. Add --data, or remove it.")

    given: Params = {}
    for key, text in {"method": method, **{key: overrides.get(key) for key in _PARAMETERS}}.items():
        if text is not None:
            kind = OneOf(METHODS) if key == "method" else BUILT_IN.parameters[key].kind
            try:
                given[key] = kind.parse(str(text).strip())
            except InputError as error:
                raise InputError(f"{key}: {error}") from None

    flags = {key: value for key, value in {"backbone": backbone, "data": data}.items() if value is not None}
    settings = load_definition(None, of_data | flags, searching=False).settings
    if data is not None:
        dataset = load_dataset(settings.sources[0], settings.reading)
        classes = arrange(dataset.classes, settings.class_names or {}, settings.base_classes, dataset.words)
    else:
        own = list(dict.fromkeys(tidy(name) for name in names or () if name.strip()))
        if names is not None and len(own) < 2:
            raise InputError(f"--classes needs at least two names, but got {own}. Give more, or leave it out.")
        classes = arrange(own, {}, "all")
    return ImportRequest(settings.backbone, given, classes)
