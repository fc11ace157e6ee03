"""The few settings that bear on scoring a finished prompt."""

from collections.abc import Mapping
from pathlib import Path

from pretune.config.definition import Definition
from pretune.config.request import load_definition
from pretune.errors import InputError

KEYS = (
    "base_classes",
    "class_names",
    "columns",
    "group_level",
    "layout",
    "literal",
    "near_copies",
    "pixel_range",
    "skip_broken",
    "test_shots",
)


def evaluation_definition(data: str | Path, overrides: Mapping[str, object]) -> Definition:
    if others := [key for key in overrides if key.partition(".")[0] not in KEYS]:
        raise InputError(f"evaluate has no use for {', '.join(others)}. It takes {', '.join(KEYS)}.")
    return load_definition(None, {**overrides, "data": data}, searching=False)
