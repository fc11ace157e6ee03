"""Never the same run twice: finding the results that a wanted run can take in place of training.

A result is known by all that it depends on. It comes from a run of this folder, superseded or not, or from one of the
folders in `reuse`. Those must also have computed it with today's pretune and libraries.
"""

import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from importlib import metadata
from itertools import count
from pathlib import Path
from typing import Any

from pretune.config.settings import USUAL_VIEWS, is_search_only
from pretune.data.validation import NoChoice
from pretune.decision.cells import by_arm
from pretune.decision.search import Search
from pretune.errors import InputError, some
from pretune.features.needs import without_variant
from pretune.parts.core.registry import BUILT_IN, without_idle_switches
from pretune.results import PROMPT_FILE, FullResult
from pretune.store.manifest import CODE, Manifest, draw_key
from pretune.store.run import Run
from pretune.version import __version__

_COMPUTING = ("torch", "torchvision", "open_clip_torch", "timm", "transformers", "pillow")
# These count by their effect: through the fingerprints, the draw, the configuration and the precisions.
_BY_EFFECT = (
    "data backbone encoders plugins shots seed augment views precision image_precision layout literal columns "
    "group_level near_copies stratify test_images class_names unlabelled"
)


def computing_versions() -> dict[str, str]:
    installed = {name: each.version for name in _COMPUTING for each in metadata.distributions(name=name)}
    return {"pretune": __version__, **installed}


def shared_conditions(manifest: Manifest) -> dict[str, Any]:
    """Return what all of a search's results depend on. A setting counts unless it is known not to."""
    settings = {
        key: value
        for key, value in manifest.shaping_settings.items()
        if key.partition(".")[0] not in _BY_EFFECT.split()
        and (not is_search_only(key) or key in ("objective", "max_gflops"))
    }
    precisions = manifest.provenance.precision, manifest.provenance.image_precision
    return settings | {"encoders": [*manifest.encoders.items()], "precision": precisions}


@dataclass(frozen=True)
class Origin:
    """Where an equal result lies."""

    search: Search
    run: Run
    dataset: str
    is_own: bool

    def result(self) -> FullResult:
        """It keeps its provenance, and with that the run that trained it."""
        result = self.search.folder.full_result(self.run, self.dataset)
        where = f"{self.search.name} ({self.search.manifest.search_id}): {self.run.role} {self.run.number}"
        provenance = replace(result.provenance, taken_from=result.provenance.taken_from or [where])
        return replace(result, provenance=provenance)

    @cached_property
    def is_sound(self) -> bool:
        from pretune.model.prompt import Prompt  # which imports torch

        folder, result = self.search.folder, self.run.results[self.dataset]
        try:
            Prompt.load(folder.folder_of(self.run, self.dataset) / PROMPT_FILE)
            tested = folder.full_result(self.run, self.dataset).tested
        except InputError:
            return False
        return tested is not None or (result.test.base is None and result.test.new is None)


class Donors:
    """The results that a search can take in place of training."""

    def __init__(self, search: Search) -> None:
        self._search, self._versions = search, computing_versions()
        paths = (Path(path) for path in search.settings.reuse or [])
        self.others = [Search.open(path) for path in paths if path != search.folder.path]
        self._shared = {id(each): shared_conditions(each.manifest) for each in (search, *self.others)}
        self._origins = defaultdict[str, list[Origin]](list)
        for donor in (search, *self.others):
            for run in (*donor.runs, *donor.outdated):
                for name in run.results if run.state == "complete" and run.is_trained else ():
                    if self._may_give(donor, run, name):
                        self._origins[self._key(donor, run, name)].append(Origin(donor, run, name, donor is search))

    def origins(self, wanted: Run) -> dict[str, Origin]:
        """Return them by data set. A sampled run is judged as it trains, and so takes nothing."""
        if wanted.proposer or not wanted.is_trained or not self._origins:
            return {}
        wanted = self._with_basis(wanted)
        forms = [wanted, replace(wanted, skips_folds=False)] if wanted.skips_folds else [wanted]
        found = {}
        for name in self._search.manifest.datasets_of(wanted):
            equal = (origin for form in forms for origin in self._origins.get(self._key(self._search, form, name), []))
            if origin := next((origin for origin in equal if origin.is_sound), None):
                found[name] = origin
        return found

    def keys_of(self, wanted: Run) -> dict[str, str]:
        """Return all that a run depends on, by data set."""
        wanted = self._with_basis(wanted)
        return {name: self._key(self._search, wanted, name) for name in self._search.manifest.datasets_of(wanted)}

    def waves(self, runs: list[Run]) -> list[list[Run]]:
        """Rows may be equal on some data sets. Then each waits for the one before it, whose results it can take."""
        if not any(run.by_data for run in runs if run.role == "trial"):
            return [runs]
        waves, first = defaultdict[int, list[Run]](list), dict[str, int]()
        for run in runs:
            keys = self.keys_of(run).values()
            wave = max(first.get(key, -1) + 1 for key in keys)
            first = dict.fromkeys(keys, wave) | first
            waves[wave].append(run)
        return [*waves.values()]

    def candidates(self) -> Iterator[tuple[Run, dict[str, Origin]]]:
        """Yield those that another folder ran in the very search of a row, numbered for this one."""
        search, manifest = self._search, self._search.manifest
        taken = {run.key for run in (*search.runs, *search.outdated)}
        numbers = (number for number in count() if ("candidate", number) not in taken)
        ours, theirs = by_arm(search.runs), [(donor, by_arm(donor.runs)) for donor in self.others]
        for row_search in manifest.searches:
            have = ours[row_search.arm]
            for donor, candidates in theirs:
                own = candidates[row_search.arm][: row_search.size]
                have_same_start = [run.seed for run in have] == [run.seed for run in own[: len(have)]]
                if not (have_same_start and all(run.taken for run in have)):
                    continue
                for run in own[len(have) :]:
                    wanted = replace(manifest.completed(run), basis={}, results={}, started=0, state="running", space=1)
                    if not (origins := self._whole(donor, run, wanted)):
                        break
                    have.append(replace(wanted, number=next(numbers), taken=[*origins]))
                    yield have[-1], origins

    def remarks(self) -> Iterator[str]:
        """Say why another folder can give nothing."""
        for donor in self.others:
            ours, theirs = self._shared[id(self._search)], self._shared[id(donor)]
            results = [result for run in donor.runs for result in run.results.values()]
            if differing := [key for key in ours if ours[key] != theirs.get(key) and key != "select_on"]:
                yield f"No run is taken from {donor.folder.path}, since it differs in {some(differing)}."
            elif results and all(result.made_with != self._versions for result in results):
                yield f"No run is taken from {donor.folder.path}, which ran with other releases or libraries."

    def _whole(self, donor: Search, run: Run, wanted: Run) -> dict[str, Origin]:
        wanted, names = self._with_basis(wanted), self._search.manifest.datasets_of(wanted)
        if {*names} != run.results.keys():
            return {}
        origins = {name: Origin(donor, run, name, is_own=False) for name in names}
        are_equal = all(self._key(donor, run, name) == self._key(self._search, wanted, name) for name in names)
        are_usable = are_equal and all(self._may_give(donor, run, name) and origins[name].is_sound for name in names)
        return origins if are_usable else {}

    def _with_basis(self, wanted: Run) -> Run:
        return replace(wanted, basis=self._search.manifest.basis_of(wanted, self._search.registry))

    def _may_give(self, donor: Search, run: Run, dataset: str) -> bool:
        manifest = donor.manifest
        basis = {key: value for key, value in manifest.stated_basis(run).items() if not key.startswith(CODE)}
        is_known = dataset in manifest.traits and draw_key(run.drawn) in manifest.fingerprints.get(dataset, {})
        is_of_today = donor is self._search or run.results[dataset].made_with == self._versions
        return is_known and is_of_today and all(manifest.facts.get(key, value) == value for key, value in basis.items())

    def _key(self, search: Search, run: Run, dataset: str) -> str:
        manifest, settings = search.manifest, search.settings
        params, traits = run.params_on(dataset), defaultdict(str, manifest.traits.get(dataset, {}))
        configuration = BUILT_IN.on_benchmark(without_idle_switches(without_variant(params)), traits["benchmark"])
        if configuration.get("template", "") is None:
            configuration["template"] = traits["template"]
        code = [value for key, value in manifest.stated_basis(run).items() if key.startswith(CODE)]
        own = {
            "configuration": configuration,
            "seeds": [run.seed, run.draw, run.shots],
            "data": [manifest.fingerprints.get(dataset, {}).get(draw_key(run.drawn), dataset), traits["read"]],
            "backbone": manifest.backbones.get(params.get("backbone", settings.backbone)),
            "augment": params.get("augment") or settings.augment or traits["augment"],
            "views": params.get("views") or settings.views or USUAL_VIEWS,
            "code": [] if BUILT_IN.knows(configuration) else sorted(code),
            "select_on": NoChoice.name if run.skips_folds and settings.validation.needs_refit else settings.select_on,
            "folds_only": bool(run.proposer) and settings.validation.needs_refit,
        }
        return json.dumps(self._shared[id(search)] | own, sort_keys=True)
