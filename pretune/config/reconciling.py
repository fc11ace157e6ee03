"""Settings that bear on each other: what a protocol supplies, what a grid overrules, and what cannot go together."""

import math
from collections.abc import Mapping
from copy import deepcopy
from typing import Any

from pretune.config.keys import key_of
from pretune.config.layers import Entry
from pretune.config.rows import AVERAGE, DATA, SEARCH, TableRow, names_of, rows_of, values_in
from pretune.config.settings import DEFAULTS, PAPER_VAL_SHOTS, Settings
from pretune.config.space import Choice, Space
from pretune.data.benchmarks import benchmark_name
from pretune.data.sources import dataset_names
from pretune.data.validation import VALIDATIONS, NoChoice, OnBaseAndDrift, OnClassFolds, Validation
from pretune.errors import suggest
from pretune.features.needs import VARIED
from pretune.kinds import spell

MOST_CELLS = 100_000


class _Changing:
    """Changes `values` in place. `origins` has the layer that each was given in, and its entry there."""

    def __init__(self, values: dict[str, Any], origins: Mapping[str, tuple[int, Entry]], space: Space) -> None:
        self._values, self._origins, self._space = values, origins, space
        self.problems: list[str] = []
        self.notes: list[str] = []
        self.warnings: list[str] = []

    @property
    def _validation(self) -> Validation:
        return VALIDATIONS[self._values.get("select_on", Validation.name)]

    def _is_typed(self, key: str) -> bool:
        """Tell whether the user gave it now, and no shipped file or stored definition."""
        return key in self._origins and not (self._origins[key][1].is_shipped or self._origins[key][1].is_stored)

    def _refuse(self, key: str, problem: str) -> None:
        self.problems.append(f"{self._origins[key][1].where}: {key}: {problem}")


class Reconciler(_Changing):
    """Settles the settings of a search or of a training."""

    def for_search(self) -> None:
        values = self._values
        self._common()
        self._protocol(chooses=True)
        if "rows" in values:
            self._beside_rows()
        self._portfolio()
        self._enqueue()
        self._objective()
        self._equal_budget()
        self._time()
        self._members()
        if values.pop("training_seed", None) is not None:
            self.notes.append("training_seed is ignored: a search gives each of its runs a seed.")
        if values.get("sampler") == "grid":
            self._grid()
        elif "rows" not in values:
            if "seeds" in values:
                self._refuse(
                    "seeds", "it needs sampler: grid, or rows. To rerun a search's leaders on fresh seeds, use confirm."
                )
            if isinstance(values.get("shots"), list):
                self._refuse("shots", "a list needs sampler: grid, or rows. Set either, or give one number.")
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
        if "rows" in self._values:
            self._refuse("rows", "only a search runs them. To train one again, export it with --row.")
        if not self._validation.makes_classifier:
            self._values["select_on"] = NoChoice.name
        self._values["confirm"] = False
        for key in (
            "enqueue",
            "equal_budget",
            "equal_time",
            "objective",
            "max_gflops",
            "reuse",
            "published",
            "time",
            "members",
        ):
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

    def _portfolio(self) -> None:
        """A value that is given later overrules its configurations' own. A later list or range leaves some out."""
        values, origins, space = self._values, self._origins, self._space
        if "portfolio" not in values:
            return
        if values.get("sampler") == "grid" or values.keys() & {"rows", "equal_budget"}:
            self.notes.append("portfolio is ignored: it does not go with a grid, rows or equal_budget.")
            del values["portfolio"]
            return
        later = [name for name in space.as_document() if origins.get(key_of(name), (-1,))[0] > origins["portfolio"][0]]
        kept = []
        for typed in values["portfolio"]:
            own = space.around(typed)
            for name in typed.keys() - own.keys() if not later and self._is_typed("portfolio") else ():
                needs = space.registry.parameters[name].when.text
                self._refuse(
                    "portfolio", f"{name} needs {needs}, which one of its configurations lacks. Set that, or remove it."
                )
            deciding = (name for name in later if name in typed and (name in space.searched or name == "method"))
            if all(space.holds(name, typed[name]) for name in deciding):
                kept.append(
                    {name: value for name, value in typed.items() if name not in later or name in space.searched}
                )
        values["portfolio"] = [each for each in kept if each] or None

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
            self._refuse(
                "objective", f"select_on: {self._validation.name} sees no new class. Use select_on: val, or base_folds."
            )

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

    def _time(self) -> None:
        """Of a time and a number of trials, whichever was given later holds."""
        values, origins = self._values, self._origins
        if "time" not in values:
            return
        if values.get("sampler") == "grid" or "rows" in values:
            self._refuse("time", "rows and a grid run all their cells. To stop early and go on later, use time_limit.")
        elif "equal_budget" in values:
            self._refuse("time", "it does not go with equal_budget. To give each the same time, use equal_time.")
        elif "trials" in values and origins["trials"][0] > origins["time"][0]:
            self.notes.append("time is dropped, so that trials sets the length.")
            del values["time"]

    def _members(self) -> None:
        values = self._values
        has_several_draws = "seeds" in values or isinstance(values.get("shots"), list) or "rows" in values
        if values.get("members", 1) > 1 and (has_several_draws or not self._validation.chooses):
            self.notes.append("members is ignored: an ensemble needs a winner, and one draw of shots.")
            del values["members"]
        elif values.get("members", 1) > 1 and self._validation.makes_classifier:
            self.notes.append("members is ignored: a classifier is one calibrated model.")
            del values["members"]

    def _protocol(self, *, chooses: bool) -> None:
        values = self._values
        if values.get("protocol") != "paper":
            return
        supplied: dict[str, Any] = {"val_shots": PAPER_VAL_SHOTS, "views": "all"}
        if chooses and values.get("base_classes") != "all" and not self._validation.is_blind_to_new:
            needs_new = values.get("objective") in ("new", "all")
            supplied["select_on"] = OnClassFolds.name if needs_new else OnBaseAndDrift.name
        for key, value in supplied.items():
            if values.setdefault(key, value) == value:
                continue
            if self._origins[key][0] < self._origins["protocol"][0]:
                self.notes.append(f"{key} is {value}, not {spell(values[key])}: protocol: paper sets it.")
                values[key] = value
            elif key != "views":  # fewer are allowed, and marked on the results
                self._refuse(key, f"protocol: paper fixes it at {value}. Remove it, or set protocol to null.")

    def _beside_rows(self) -> None:
        """The sampler and the pruning are those of the rows that are searches, which all have one budget."""
        values = self._values
        if values.get("sampler") == "grid":
            del values["sampler"]
        for key in ("confirm", "enqueue", "equal_budget", "equal_time"):
            if values.pop(key, None):
                self.notes.append(f"{key} is ignored: each row runs on all the seeds, and a searched one gets trials.")
        if self._validation.makes_classifier:
            self._refuse(
                "rows", "a classifier has none. Remove select_on: cross_validation, and keep base_classes: all."
            )
        self._seeds()

    def _seeds(self) -> None:
        if "seeds" in self._values and isinstance(self._origins["seeds"][1].node.value, str):
            [seed] = self._values["seeds"]
            self.warnings.append(
                f"seeds: {seed} is one seed, the one numbered {seed}, and not a count as confirm.seeds is. "
                "For several, list them: seeds: [1, 2, 3]."
            )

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
        self._seeds()
        if "seeds" in values and "seed" in values and self._origins["seed"][0] >= self._origins["seeds"][0]:
            self.notes.append("seed is ignored: seeds gives the draws.")
        if values.get("confirm") and (draws > 1 or "seeds" in values or not self._validation.chooses):
            self.notes.append("confirm is off: it does not go with seeds, a list of shots, or select_on: none.")
            values["confirm"] = False


class TableReconciler(_Changing):
    """Settles `rows` and `published`, whose values are bound up with the parameters and with the data."""

    def rows(self) -> None:
        """A parameter that is given later than the rows overrules them, as it would any other value."""
        listed, settings = deepcopy(self._values["rows"]), Settings.of_keys(self._values)
        for name in (name for name in self._space.as_document() if self._is_later(key_of(name), "rows")):
            maps = [each for row in listed.values() for each in (row, *row.get(DATA, {}).values())]
            if [each.pop(name) for each in maps if name in each]:
                self.notes.append(f"{name} takes the place of the rows' own values of it.")
        self._values["rows"] = listed
        lists = [each.values for each in self._space.searched.values() if isinstance(each, Choice)]
        if len(listed) * len(settings.draws) * math.prod(map(len, lists)) > MOST_CELLS:
            self._refuse("rows", f"this table has over {MOST_CELLS:,} runs. Shorten its lists.")
            return
        sources = dict(zip(dataset_names(settings.sources), settings.sources, strict=True))
        rows = [*rows_of(listed, self._space, sources)]
        for name, values in listed.items():
            self._row(name, values, [row for row in rows if row.listed == name], sources)
        used = {name for row in rows for name in row.parameters}
        for name in (name for name in self._space.as_document() if name not in used):
            if self._is_typed(key_of(name)):
                self._refuse(key_of(name), "it applies to no row. Remove it.")

    def _row(self, name: str, values: dict[str, Any], rows: list[TableRow], sources: Mapping[str, str]) -> None:
        registry = self._space.registry
        idle = [key for key in values if key not in (DATA, SEARCH) and not any(key in row.parameters for row in rows)]
        for dataset, own in rows[0].data.items():
            idle += [key for key in own if all(key in row.space(registry, dataset).idle() for row in rows)]
        for key in idle:
            needs = registry.parameters[key].when.text
            self._refuse("rows", f"{name}: {key}: it can never apply, since it needs {needs}. Set that, or remove it.")
        if not any(row.is_search for row in rows):
            if SEARCH in values and not any(self._is_later(key, "rows") for key in self._origins):
                self.notes.append(f"{name} has no list or range, and so is no search.")
        elif not self._validation.chooses:
            self._refuse("rows", f"{name} is a search, and select_on: none chooses nothing. Set select_on to null.")
        known = {each for dataset, source in sources.items() for each in names_of(source, dataset)}
        for dataset in sorted(values.get(DATA, {}).keys() - known):
            if self._is_typed("rows") and not self._is_later("data", "rows"):
                self._refuse("rows", f"{name}: data: there is no data set {dataset}. {suggest(dataset, sources)}")
            else:
                self.notes.append(f"{name} has values for {dataset}, and no data set has that name now.")

    def published(self, data_then: str | list[str]) -> None:
        """An average is over the data that was given when it was."""
        figures, now = self._values["published"], Settings.of_keys(self._values).sources
        if sorted(map(benchmark_name, now)) != sorted(map(benchmark_name, Settings(data=data_then).sources)):
            self._values["published"] = {
                key: {data: each for data, each in row.items() if data != AVERAGE} for key, row in figures.items()
            }
        parameters, names = {*self._space.registry.parameters, *VARIED, "shots"}, self._values.get("rows", {})
        for key in figures if self._is_typed("published") and not self._is_later("rows", "published") else ():
            if key not in names and not (values_in(key) and values_in(key).keys() <= parameters):
                self._refuse("published", f"'{key}' is neither a row's name, nor values such as 'method=coop shots=4'.")

    def _is_later(self, key: str, than: str) -> bool:
        return key in self._origins and self._origins[key][0] > self._origins[than][0]
