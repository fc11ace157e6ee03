"""Settings that bear on each other: what a protocol supplies, what a grid overrules, and what cannot go together."""

import math
from collections.abc import Mapping
from typing import Any

from pretune.config.keys import key_of
from pretune.config.layers import Entry
from pretune.config.settings import DEFAULTS, PAPER_VAL_SHOTS, Settings
from pretune.config.space import Choice, Space
from pretune.data.validation import VALIDATIONS, NoChoice, OnClassFolds, Validation
from pretune.errors import suggest
from pretune.features.needs import VARIED
from pretune.kinds import spell

MOST_CELLS = 100_000


class Reconciler:
    """Changes `values` in place. `origins` has the layer that each was given in, and its entry there."""

    def __init__(self, values: dict[str, Any], origins: Mapping[str, tuple[int, Entry]], space: Space) -> None:
        self._values, self._origins, self._space = values, origins, space
        self.problems: list[str] = []
        self.notes: list[str] = []
        self.warnings: list[str] = []

    @property
    def _validation(self) -> Validation:
        return VALIDATIONS[self._values.get("select_on", Validation.name)]

    def for_search(self) -> None:
        values = self._values
        self._common()
        self._protocol(chooses=True)
        self._enqueue()
        self._objective()
        self._equal_budget()
        if values.pop("training_seed", None) is not None:
            self.notes.append("training_seed is ignored: a search gives each of its runs a seed.")
        if values.get("sampler") == "grid":
            self._grid()
        else:
            if "seeds" in values:
                self._refuse(
                    "seeds", "it needs sampler: grid. To rerun a search's leaders on fresh seeds, use confirm."
                )
            if isinstance(values.get("shots"), list):
                self._refuse("shots", "a list needs sampler: grid. Set that, or give one number.")
            if not self._validation.chooses:
                self._refuse("select_on", "none needs sampler: grid, since other samplers and ASHA choose as they go.")
        if self._validation.needs_refit and values.get("base_classes") == "all":
            self._refuse("select_on", "with base_classes: all there are no new classes to stand in for. Use val.")

    def for_training(self) -> None:
        self._common()
        self._protocol(chooses=False)
        for key, remedy in (("data", "data=D"), ("shots", "shots=N"), ("seeds", "seeds=null --set seed=N")):
            if isinstance(self._values.get(key), list):
                self._refuse(key, f"only a search takes a list. Give one, as in --set {remedy}.")
        if not self._validation.makes_classifier:
            self._values["select_on"] = NoChoice.name
        self._values["confirm"] = False
        for key in ("enqueue", "equal_budget", "equal_time", "objective", "max_gflops"):
            self._values.pop(key, None)

    def _common(self) -> None:
        self._device()
        self._length()
        self._cross_validation()

    def _length(self) -> None:
        """Whoever overrides the epochs means to change how long training lasts."""
        values, origins = self._values, self._origins
        if "epochs" in values and "total_steps" in values and origins["epochs"][0] > origins["total_steps"][0]:
            self.notes.append("total_steps is dropped, so that epochs sets the length. Give both to keep it.")
            del values["total_steps"]

    def _device(self) -> None:
        if self._values.get("device") == "cuda" and self._values.get("resources.gpu") == 0:
            self.notes.append("resources.gpu: 0 is ignored, since the device is cuda.")
            del self._values["resources.gpu"]

    def _cross_validation(self) -> None:
        """It trains on all the classes, and is no published protocol. Whichever was given later holds."""
        values, name = self._values, self._validation.name
        if not self._validation.makes_classifier:
            return
        for key, suitable in (("base_classes", "all"), ("protocol", None)):
            if values.get(key, suitable) == suitable:
                continue
            theirs, ours = self._origins[key][0], self._origins["select_on"][0]
            if theirs > ours:
                self.notes.append(f"select_on: {name} is dropped: it does not go with that {key}.")
                del values["select_on"]
                return
            if theirs == ours:
                self._refuse(key, f"it does not go with select_on: {name}. Remove one of them.")
            else:
                self.notes.append(f"{key} is dropped: it does not go with select_on: {name}.")
                del values[key]
        values["base_classes"] = "all"

    def _enqueue(self) -> None:
        """A configuration loses the values that a later layer has taken out of the space."""
        if "enqueue" not in self._values:
            return
        configurations, layer = self._values.pop("enqueue"), self._origins["enqueue"][0]
        if self._values.get("sampler") == "grid":
            self.notes.append("enqueue is ignored: a grid runs all its cells.")
            return
        kept = []
        for typed in configurations:
            given = {name: value for name, value in typed.items() if not self._is_setting(name, value)}
            outside = [name for name, value in given.items() if not self._space.holds(name, value)]
            for name in outside:
                key = key_of(name)
                is_overruled = key in self._origins and (self._origins[key][0] > layer or key not in self._values)
                if not is_overruled:
                    problem = f"{name}: {spell(given[name])} is outside the space. Add it to {name} under parameters."
                    self._refuse("enqueue", problem)
            inside = {name: value for name, value in given.items() if name not in outside}
            idle = [name for name in self._space.narrowed(inside).idle() if name in inside]
            self.notes += [f"enqueue: {name} is dropped where the other values leave it idle." for name in idle]
            kept.append({name: value for name, value in inside.items() if name not in idle})
        self._values["enqueue"] = [each for each in kept if each]

    def _is_setting(self, name: str, value: Any) -> bool:
        """A backbone or an augmentation that is not searched is no part of the space, and may still be named."""
        return name in VARIED and self._values.get(name, DEFAULTS[name]) == value

    def _objective(self) -> None:
        values = self._values
        objective = values.get("objective")
        if objective == "new" and values.get("base_classes") == "all":
            self._refuse("objective", "there are no new classes with base_classes: all. Remove one of them.")
        elif (
            objective in ("new", "all") and not self._validation.has_new_scores and values.get("base_classes") != "all"
        ):
            self._refuse("objective", "select_on: base sees no new class. Use select_on: val, or base_folds.")

    def _equal_budget(self) -> None:
        values, space = self._values, self._space
        name = values.get("equal_budget")
        if name is None:
            if "equal_time" in values:
                self._refuse("equal_time", "it needs a parameter to share the time among, as in equal_budget: method.")
            return
        choice, key = space.searched.get(name), key_of(name)
        is_overruled = key in self._origins and self._origins[key][0] > self._origins["equal_budget"][0]
        if values.get("sampler") == "grid" or (is_overruled and not isinstance(choice, Choice)):
            cause = "a grid runs all its cells" if values.get("sampler") == "grid" else f"{name} is no longer a list"
            self.notes.append(f"equal_budget is ignored: {cause}.")
            values.pop("equal_time", None)
            del values["equal_budget"]
        elif not isinstance(choice, Choice):
            lists = [name for name, each in space.searched.items() if isinstance(each, Choice)]
            advice = suggest(name, lists) if lists else "List some values under parameters."
            self._refuse("equal_budget", f"{name} is not a parameter with a list of values. {advice}")
        elif any(name not in params for params in space.corners()):
            needs = space.registry.parameters[name].when.text
            self._refuse("equal_budget", f"{name} must apply to every trial, but needs {needs}. Fix that for all.")
        elif "equal_time" not in values:
            asked, arms = values.get("trials", Settings.trials), len(choice.values)
            values["trials"] = arms * math.ceil(asked / arms)
            if values["trials"] != asked:
                self.notes.append(f"trials is raised to {values['trials']}, so that each {name} gets as many.")

    def _protocol(self, *, chooses: bool) -> None:
        values = self._values
        if values.get("protocol") != "paper":
            return
        supplied: dict[str, Any] = {"val_shots": PAPER_VAL_SHOTS, "views": "all"}
        if chooses and values.get("base_classes") != "all" and not self._validation.is_blind_to_new:
            supplied["select_on"] = OnClassFolds.name
        for key, value in supplied.items():
            if values.setdefault(key, value) == value:
                continue
            if self._origins[key][0] < self._origins["protocol"][0]:
                self.notes.append(f"{key} is {value}, not {spell(values[key])}: protocol: paper sets it.")
                values[key] = value
            elif key != "views":  # fewer are allowed, and marked on the results
                self._refuse(key, f"protocol: paper fixes it at {value}. Remove it, or set protocol to null.")

    def _grid(self) -> None:
        values, endless = self._values, self._space.endless
        for name in endless:
            problem = "a grid cannot cover a range of real numbers. List the values, as in [0.002, 0.02]."
            self._refuse(key_of(name), problem)
        shots, seeds = values.get("shots"), values.get("seeds", [0])
        draws = len(seeds) * (len(shots) if isinstance(shots, list) else 1)
        cells = 0 if endless else draws * self._space.count(MOST_CELLS + 1)
        if cells > MOST_CELLS:
            self._refuse("sampler", f"this grid has over {MOST_CELLS:,} runs. Shorten its lists, or use tpe.")
        if values.get("trials", cells) != cells and self._origins["trials"][0] >= self._origins["sampler"][0]:
            self.notes.append(f"trials is ignored: a grid runs all its {cells} cells.")
        values |= {"trials": cells, "asha": False}
        if "seeds" in values and isinstance(self._origins["seeds"][1].node.value, str):
            self.warnings.append(
                f"seeds: {seeds[0]} is one seed, the one numbered {seeds[0]}, and not a count as confirm.seeds is. "
                "For several, list them: seeds: [1, 2, 3]."
            )
        if "seeds" in values and "seed" in values and self._origins["seed"][0] >= self._origins["seeds"][0]:
            self.notes.append("seed is ignored: seeds gives the draws.")
        if values.get("confirm") and (draws > 1 or "seeds" in values or not self._validation.chooses):
            self.notes.append("confirm is off: it does not go with seeds, a list of shots, or select_on: none.")
            values["confirm"] = False

    def _refuse(self, key: str, problem: str) -> None:
        self.problems.append(f"{self._origins[key][1].where}: {key}: {problem}")
