"""What is exported: which prompt, how far that choice holds, and the file and the plugins that train it again."""

import math
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import yaml

from pretune.config.definition import DESCRIPTIONS_FILE, Descriptions
from pretune.config.settings import SETTINGS, USUAL_VIEWS, is_search_only
from pretune.data.sources import dataset_names, is_path
from pretune.decision.plan import what_is_lacking
from pretune.decision.search import Search
from pretune.decision.table import Table
from pretune.errors import InputError, some
from pretune.model.prompt import Prompt
from pretune.parts.core.bytecode import digest
from pretune.parts.core.identities import PASSED, changed_pieces, digests_of_plugin, owners
from pretune.parts.core.parameter import Params
from pretune.parts.core.plugins import Plugin
from pretune.parts.core.registry import BUILT_IN, without_idle_switches
from pretune.paths import user_path
from pretune.store.following import own_augment
from pretune.store.manifest import Manifest
from pretune.store.run import Run, label

PLUGINS_FOLDER = "plugins"

CONFIG_FILE = "config.yaml"
# All other settings are kept, so that one which is added later is not lost.
_OF_THE_MACHINE = ("resources", "concurrency", "time_limit", "device", "share_passes", "storage", "experiment")


@dataclass(frozen=True)
class Chosen:
    run: Run
    dataset: str
    data: str
    """Where that data set is now."""
    moved: bool
    prompt: Path

    def members(self, search: Search) -> dict[str, "Chosen"]:
        """Return each run that trained some of it, by the name of the file that trains that again."""
        runs = search.sources_of(self.run) if self.run.role == "ensemble" else [self.run]
        names = [CONFIG_FILE, *(f"config-{number}.yaml" for number in range(2, len(runs) + 1))]
        return {name: replace(self, run=run) for name, run in zip(names, runs, strict=True)}


@dataclass(frozen=True)
class Pick:
    """A cell of the search's table. Without a row, it is the winner."""

    row: str | None = None
    seed: int | None = None
    shots: str | None = None

    def run_in(self, search: Search) -> Run:
        """By default it has the row's first seed, and not its best, which would flatter it."""
        if self.row is None:
            if self.seed is not None or self.shots:
                raise InputError("--seed and --shots choose among the runs of a row. Name one with --row.")
            return search.required_winner()
        lines = Table.of(search).named(self.row)
        found = [line for line in lines if self.shots in (None, str(line.shots))]
        if len(found) != 1:
            raise InputError(
                f"Choose the shots of {self.row} with --shots: {some([str(line.shots) for line in lines])}."
            )
        runs = found[0].group.runs
        if found[0].group.kind == "probe":
            raise InputError(
                "The linear probe is not saved. For one that is, give a row method: frozen and head: linear."
            )
        if not (chosen := [run for run in runs if self.seed in (None, run.draw)]):
            raise InputError(
                f"{self.row} has no run on seed {self.seed}. It has {some([str(run.draw) for run in runs])}."
            )
        return chosen[0]

    def folder_for(self, choice: Chosen) -> str:
        """Return its place in the search's folder. A cell's lies apart, so that it replaces no other export."""
        run = choice.run
        if self.row is None:
            return f"export/{choice.dataset if run.datasets else ''}"
        row = re.sub(r"\W+", "-", self.row)[:60]
        if row != self.row.replace(" ", "-") or "-" in self.row:  # which another name could come to
            row = f"{row.strip('-')}-{digest(ascii(self.row).encode())[:4]}"
        return f"cells/{row}-{choice.dataset}-shots{run.shots}-seed{run.draw}"


def choose(search: Search, typed_data: str | None, pick: Pick) -> Chosen:
    run, sources = pick.run_in(search), search.definition.sources
    dataset, data = _data(sources, typed_data)
    prompt = search.folder.prompt_path(run, dataset)
    assert prompt
    return Chosen(run, dataset, data, data != sources[dataset], prompt)


def doubts(search: Search) -> Iterator[str]:
    settings = search.settings
    if lack := what_is_lacking(search):
        yield f"The search is unfinished: {lack}. Its winner may yet change."
    if search.winner is not search.single_winner:
        return
    if not (search.verdict and search.verdict.confirmed):
        if settings.validation.makes_classifier and not settings.confirm:
            return
        remedy = "Finish the search" if settings.confirm else "Run the search again with --set confirm=true"
        # A grid over seeds takes no confirmation.
        advice = "" if settings.seeds else f" {remedy} to try it on fresh seeds."
        yield f"The winner is unconfirmed: it led on one seed, which is partly luck.{advice}"
    elif search.verdict.unconfirmed_leaders and not settings.confirm:
        yield "Later trials lead on one seed. Run the search again with --set confirm=true to let them compete."


def _data(sources: dict[str, str], typed: str | None) -> tuple[str, str]:
    """Return a data set's name and its place. What was typed is a name, or a place that may be new."""
    if typed in sources and not (is_path(typed) and Path(typed).exists()):
        return typed, sources[typed]
    place = str(user_path(typed)) if typed and is_path(typed) else typed
    if len(sources) == 1:
        [(name, source)] = sources.items()
        return name, place or source
    if place:
        name = next((name for name, source in sources.items() if source == place), dataset_names([place])[0])
        if name in sources:
            return name, place
    raise InputError(
        f"This search has a prompt for each data set. Choose one with --data NAME: {some([*sources], 60)}."
    )


def carry_plugins(search: Search, prompt: Prompt, folder: Path, lacking: Callable[[str], None]) -> list[str]:
    """Copy the search's plugins and their modules if the winner needs them, and return their paths from the folder."""
    if all(BUILT_IN.knows(_without_unneeded_parts(member.params)) for member in prompt.members):
        return []
    places = {Path(place).name: Path(place) for place in search.settings.plugins or []}
    paths = []
    for name in owners(search.manifest.code):
        if name.startswith(PASSED):
            lacking(
                f"The part '{name.removeprefix(PASSED)}' was passed by a program, and only a plugin can be carried."
            )
            continue
        place, path = places.get(name, Path(name)), f"{PLUGINS_FOLDER}/{name}"
        paths.append(path)
        try:
            _unchanged(place, search.manifest).write(folder / path)
        except InputError as error:
            lacking(str(error))
    return paths


def _without_unneeded_parts(params: Params) -> Params:
    """Return a configuration without the switches of the user's parts if they are all off, so that it needs none."""
    rest = without_idle_switches(params)
    return rest if BUILT_IN.knows(rest) else params


def runs_added_parts(prompt: Prompt) -> bool:
    return any(each.parts != BUILT_IN.parts_of(each.params).for_inference().names() for each in prompt.members)


def _unchanged(place: Path, manifest: Manifest) -> Plugin:
    def refusal(what: str) -> InputError:
        return InputError(f"{what} is gone or has changed since the search. Restore it, and export again.")

    if copies := [copy for copy in manifest.plugin_copies if copy.name == place.name]:
        return copies[0]
    if not place.is_file():
        raise refusal(f"The plugin {place}")
    plugin = Plugin.read(place)
    stored, now = manifest.code, digests_of_plugin(plugin, as_text=True)
    pieces = changed_pieces(plugin.name, stored, now, is_whole=manifest.is_code_whole)
    if plugin.name in pieces:
        raise refusal(f"The plugin {place}")
    if pieces:
        raise refusal(f"Code that the plugin {place} imports, in {some(pieces)},")
    return plugin


def document_of(search: Search, choice: Chosen, prompt: Prompt, plugins: list[str]) -> dict[str, Any]:
    """Spell out every value, so that a later change of a default changes nothing."""
    settings = {
        key: getattr(search.settings, each.attribute)
        for key, each in SETTINGS.items()
        if not is_search_only(key) and key.partition(".")[0] not in _OF_THE_MACHINE
    }
    columns = {key.partition(".")[2]: settings.pop(key) for key in [*settings] if key.startswith("columns.")}
    settings["columns"] = _given(columns) or None
    settings |= {"data": choice.data, "backbone": prompt.backbone.name, "plugins": plugins or None}
    settings["augment"] = choice.run.params.get("augment", search.settings.augment or own_augment(choice.data))
    settings["views"] = choice.run.params.get("views", search.settings.views or USUAL_VIEWS)
    settings["training_seed"] = None if choice.run.seed == choice.run.drawn.seed else choice.run.seed
    settings["precision"] = choice.run.precision or search.settings.precision
    settings["image_precision"] = prompt.precisions.image
    settings["encoders"] = [each.name for each in prompt.encoders.values()] or None
    settings["select_on"] = search.settings.select_on if prompt.calibration else None
    settings["descriptions"] = (
        DESCRIPTIONS_FILE if prompt.described and prompt.params.get("description_weight") else None
    )
    settings["fourth_band"] = prompt.pixels.fourth_band
    if isinstance(prompt.pixels.pixel_range, tuple):
        settings["pixel_range"] = list(prompt.pixels.pixel_range)
    if search.manifest.round > 1 and (listing := search.listings[choice.dataset]).placement.tested:
        settings["test_images"] = settings["test_images"] or listing.images
    if not search.settings.may_use_gpu:  # a GPU would round otherwise
        settings["resources"] = {"gpu": 0}
    # The prompt's parameters have its data set's own template, which those of a run on several leave open.
    params = _given(_without_unneeded_parts(prompt.params))
    if params.get("description_weight") and not prompt.described:  # a preset's, which had nothing to weigh
        params["description_weight"] = 0.0
    return _given(settings | choice.run.drawn._asdict()) | {"parameters": params}


def carry_descriptions(search: Search, folder: Path, lacking: Callable[[str], None]) -> None:
    """The prompt holds their features, but training needs the sentences."""
    place = Path(search.settings.descriptions or DESCRIPTIONS_FILE)
    with suppress(InputError):
        descriptions = search.definition.descriptions or Descriptions.read(place)
        if descriptions.digest == search.manifest.descriptions_digest:
            (folder / DESCRIPTIONS_FILE).write_bytes(descriptions.to_json())
            return
    lacking(f"The file {place} is gone or has changed since the search. Restore it, and export again.")


def why_inexact(search: Search, winner: Run, refitted_on: str | None) -> str | None:
    """Say why its configuration would give another prompt, if only by rounding. A refit names its device."""
    if (refitted_on or (winner.result and winner.result.provenance.device)) == "cuda":
        return "it was trained on a GPU, whose sums come in no fixed order."
    if not refitted_on and _may_have_shared_passes(search, winner):
        return "the search may have trained it in one pass with other runs. With share_passes: none, no search does."
    return None


def _may_have_shared_passes(search: Search, winner: Run) -> bool:
    """Tell whether another run trained at the same time and could join this one, which changes the rounding."""
    settings = search.settings
    if settings.validation.makes_classifier and winner.result and winner.result.provenance.device == "cpu":
        return False  # its own folds fill the pass

    def can_share(run: Run) -> bool:
        params = _without_unneeded_parts(run.params)
        return (
            settings.lets_share(is_sampled=bool(run.proposer)) and BUILT_IN.knows(params) and BUILT_IN.can_share(params)
        )

    others = (run for run in search.runs if run is not winner and run.is_trained)
    beside = (run for run in others if run.started < winner.ended and winner.started < (run.ended or math.inf))
    return can_share(winner) and any(map(can_share, beside))


def write_config(
    file: Path, document: dict[str, Any], choice: Chosen, *, refitted: bool, inexact: str | None, members: int
) -> None:
    remarks = [
        f"The configuration of {label(choice.run)}{', on all the classes' * refitted}.",
        f"Train it with: pretune train --config {file.name}",
    ]
    repeated = f"one of the exported prompt's {members} members" if members > 1 else "the exported prompt"
    if inexact:
        remarks += [f"That repeats {repeated} up to rounding, which training can magnify:", inexact]
    else:
        remarks.append(f"That repeats {repeated}.")
    body = yaml.safe_dump(document, sort_keys=False, allow_unicode=True, width=sys.maxsize)
    file.write_text("".join(f"# {remark}\n" for remark in remarks) + body, encoding="utf-8")


def _given(values: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}
