"""The winner's configuration, as a file for `pretune train --config`."""

import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from pretune.config.descriptions import DESCRIPTIONS_FILE, Descriptions
from pretune.config.settings import SETTINGS
from pretune.errors import InputError
from pretune.export.choice import Chosen
from pretune.export.plugins import without_idle_switches
from pretune.model.saved import Prompt
from pretune.runs.naming import label
from pretune.runs.stored import StoredSearch

CONFIG_FILE = "config.yaml"
# All other settings are kept, so that one which is added later is not lost.
_SEARCH_ONLY = {
    "seeds",
    "trials",
    "enqueue",
    "equal_budget",
    "equal_time",
    "objective",
    "max_gflops",
    "sampler",
    "select_on",
    "confirm",
    "asha",
    "resources",
    "concurrency",
    "time_limit",
    "cuda_graphs",
    "device",
    "share_passes",
    "storage",
}


def document_of(search: StoredSearch, choice: Chosen, prompt: Prompt, plugins: list[str]) -> dict[str, Any]:
    """Spell out every value, so that a later change of a default changes nothing."""
    settings = {
        key: getattr(search.settings, each.attribute)
        for key, each in SETTINGS.items()
        if key.partition(".")[0] not in _SEARCH_ONLY
    }
    columns = {key.partition(".")[2]: settings.pop(key) for key in [*settings] if key.startswith("columns.")}
    settings["columns"] = _given(columns) or None
    settings |= {"data": choice.data, "backbone": prompt.backbone.name, "plugins": plugins or None}
    settings["augment"] = choice.record.params.get("augment", search.settings.augment)
    settings["select_on"] = search.settings.select_on if prompt.calibration else None
    settings["descriptions"] = DESCRIPTIONS_FILE if prompt.described else None
    if isinstance(prompt.pixels.pixel_range, tuple):
        settings["pixel_range"] = list(prompt.pixels.pixel_range)
    if not search.settings.may_use_gpu:  # a GPU would change the precision
        settings["resources"] = {"gpu": 0}
    # The prompt's parameters have its data set's own template, which those of a run on several leave open.
    return _given(settings | choice.draw._asdict()) | {"parameters": _given(without_idle_switches(prompt.params))}


def carry_descriptions(search: StoredSearch, folder: Path, lacking: Callable[[str], None]) -> None:
    """The prompt holds their features, but training needs the sentences."""
    place = Path(search.settings.descriptions or DESCRIPTIONS_FILE)
    with suppress(InputError):
        descriptions = Descriptions.read(place)
        if descriptions.digest == search.manifest.identity["descriptions"]:
            (folder / DESCRIPTIONS_FILE).write_bytes(descriptions.to_json())
            return
    lacking(f"The file {place} is gone or has changed since the search. Restore it, and export again.")


def write_config(file: Path, document: dict[str, Any], choice: Chosen, *, refitted: bool, repeats: bool) -> None:
    remarks = [
        f"The configuration of {label(choice.record)}{', on all the classes' * refitted}.",
        f"Train it with: pretune train --config {file.name}",
    ]
    if repeats:
        remarks.append("That repeats the exported prompt.")
    else:
        remarks += [
            "That gives the same configuration and the same draw of shots, but not the exported prompt itself:",
            f"the search trained it with the seed {choice.record.seed}, and train uses `seed` for training too.",
        ]
    body = yaml.safe_dump(document, sort_keys=False, allow_unicode=True, width=sys.maxsize)
    file.write_text("".join(f"# {remark}\n" for remark in remarks) + body, encoding="utf-8")


def _given(values: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}
