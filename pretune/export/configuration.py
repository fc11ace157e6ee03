"""The winner's configuration, as a file for `pretune train --config`."""

import math
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from pretune.config.descriptions import DESCRIPTIONS_FILE, Descriptions
from pretune.config.settings import SETTINGS
from pretune.decision.search import Search
from pretune.errors import InputError
from pretune.export.choice import Chosen
from pretune.export.plugins import without_idle_switches
from pretune.model.saved import Prompt
from pretune.parts.core.registry import BUILT_IN
from pretune.store.run import Run, label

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
    "distinct_leaders",
    "asha",
    "resources",
    "concurrency",
    "time_limit",
    "device",
    "share_passes",
    "storage",
}


def document_of(search: Search, choice: Chosen, prompt: Prompt, plugins: list[str]) -> dict[str, Any]:
    """Spell out every value, so that a later change of a default changes nothing."""
    settings = {
        key: getattr(search.settings, each.attribute)
        for key, each in SETTINGS.items()
        if key.partition(".")[0] not in _SEARCH_ONLY
    }
    columns = {key.partition(".")[2]: settings.pop(key) for key in [*settings] if key.startswith("columns.")}
    settings["columns"] = _given(columns) or None
    settings |= {"data": choice.data, "backbone": prompt.backbone.name, "plugins": plugins or None}
    settings["augment"] = choice.run.params.get("augment", search.settings.augment)
    settings["training_seed"] = None if choice.run.seed == choice.run.drawn.seed else choice.run.seed
    settings["precision"] = choice.run.precision or search.settings.precision
    settings["select_on"] = search.settings.select_on if prompt.calibration else None
    settings["descriptions"] = DESCRIPTIONS_FILE if prompt.described else None
    settings["fourth_band"] = prompt.pixels.fourth_band
    if isinstance(prompt.pixels.pixel_range, tuple):
        settings["pixel_range"] = list(prompt.pixels.pixel_range)
    if search.manifest.round > 1 and (listing := search.listings[choice.dataset]).placement.tested:
        settings["test_images"] = settings["test_images"] or listing.images
    if not search.settings.may_use_gpu:  # a GPU would round otherwise
        settings["resources"] = {"gpu": 0}
    # The prompt's parameters have its data set's own template, which those of a run on several leave open.
    return _given(settings | choice.run.drawn._asdict()) | {"parameters": _given(without_idle_switches(prompt.params))}


def carry_descriptions(search: Search, folder: Path, lacking: Callable[[str], None]) -> None:
    """The prompt holds their features, but training needs the sentences."""
    place = Path(search.settings.descriptions or DESCRIPTIONS_FILE)
    with suppress(InputError):
        descriptions = search.definition.descriptions or Descriptions.read(place)
        if descriptions.digest == search.manifest.descriptions_digest:
            (folder / DESCRIPTIONS_FILE).write_bytes(descriptions.to_json())
            return
    lacking(f"The file {place} is gone or has changed since the search. Restore it, and export again.")


def may_have_shared_passes(search: Search, record: Run) -> bool:
    """Tell whether another run trained at the same time and could join this one, which changes the rounding."""
    settings = search.settings
    if settings.validation.makes_classifier and record.result and record.result.provenance.device == "cpu":
        return False  # its own folds fill the pass

    def can_share(run: Run) -> bool:
        params = without_idle_switches(run.params)
        return (
            settings.lets_share(is_sampled=bool(run.proposer)) and BUILT_IN.knows(params) and BUILT_IN.can_share(params)
        )

    others = (run for run in search.runs if run is not record and run.role != "probe")
    beside = (run for run in others if run.started < record.ended and record.started < (run.ended or math.inf))
    return can_share(record) and any(map(can_share, beside))


def write_config(file: Path, document: dict[str, Any], choice: Chosen, *, refitted: bool, repeats: bool) -> None:
    remarks = [
        f"The configuration of {label(choice.run)}{', on all the classes' * refitted}.",
        f"Train it with: pretune train --config {file.name}",
    ]
    if repeats:
        remarks.append("That repeats the exported prompt.")
    else:
        remarks += [
            "That repeats the exported prompt up to rounding, which training can magnify:",
            "the search may have trained it in one pass with other runs. With share_passes: none, no search does.",
        ]
    body = yaml.safe_dump(document, sort_keys=False, allow_unicode=True, width=sys.maxsize)
    file.write_text("".join(f"# {remark}\n" for remark in remarks) + body, encoding="utf-8")


def _given(values: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}
