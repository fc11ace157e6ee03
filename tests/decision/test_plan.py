"""What a search owes, wherever it is interrupted, and what a run depends on."""

import json
from collections import Counter
from dataclasses import replace

import pinned
import pytest
from watching import Spy

import pretune
from pretune.config.request import load_definition
from pretune.decision.plan import owed
from pretune.decision.search import Search
from pretune.search import driver

pytestmark = pytest.mark.usefixtures("in_process", "without_onednn", "rough_probe")


class Accountant(Spy):
    """Reads the folder, as `status` would, each time that a run ends."""

    def __init__(self, out):
        super().__init__()
        self.out, self.ended, self.forecasts = out, [], []

    def update(self, run):
        if run.state != "running":
            self.ended.append(run)
            self.forecasts.append(owed(Search.open(self.out)))


@pytest.fixture
def small(ten):
    return {"data": ten, "backbone": pinned.BUNDLED, "views": 1, "test_shots": 2, "epochs": 2, "concurrency": 1}


@pytest.mark.parametrize(
    ("space", "given"),
    [
        ("anchor", {"trials": 2, "confirm.top": 1, "confirm.seeds": 2, "select_on": "base_folds"}),
        ("anchor", {"trials": 1, "confirm.top": 1, "confirm.seeds": 2, "base_classes": "all"}),
        (None, {"sampler": "grid", "method": "[coop, gda]", "seeds": "[1, 2]"}),
        ("classifier", {"trials": 2}),
    ],
    ids=["folds", "probes", "grid", "classifier"],
)
def test_after_every_run_the_folder_owes_exactly_the_runs_that_then_follow(space, given, small, tracking_uri, tmp_path):
    driver.search(load_definition(space, small | given), tmp_path, tracking_uri, watcher := Accountant(tmp_path))
    for done, stages in enumerate(watcher.forecasts, 1):
        later = watcher.ended[done:]
        assert sum((stage.counts for stage in stages), Counter()) == Counter(run.role for run in later)
        known = [(run.key, run.params, run.seed) for stage in stages[:1] for run in stage.runs]
        assert [each for each in known if each not in [(run.key, run.params, run.seed) for run in later]] == []


def test_a_failed_run_and_an_exhausted_space_leave_nothing_owed(small, tracking_uri, tmp_path):
    definition = load_definition(None, small | {"lr": [0.01, 1e30], "trials": 9, "asha": False, "epochs": 3})
    result = driver.search(definition, tmp_path, tracking_uri, Spy())
    search = Search.open(tmp_path)
    assert sorted(run.failure or "" for run in search.runs if run.role == "trial") == ["", "diverged"]
    assert (result.finished, result.exhausted, owed(search)) == (True, True, [])


def test_a_space_whose_configurations_have_run_under_another_methods_name_leaves_nothing_owed(
    small, tracking_uri, tmp_path
):
    for given in ({"method": "coop"}, {"method": "pre", "encoder": "none"}):
        given |= {"lr": [0.002, 0.004], "trials": 6, "context_length": 4, "init": "random", "batch_size": 32}
        result = driver.search(load_definition(None, small | given), tmp_path, tracking_uri, Spy())
    assert (len(result.trials), result.finished, pretune.load_search(tmp_path).finished) == (2, True, True)


def test_a_run_is_ruled_out_by_the_kind_of_its_failure_and_not_by_its_words(small, tracking_uri, tmp_path, monkeypatch):
    monkeypatch.setattr("pretune.training.workers.cost_refusal", lambda cost, most: "Too dear.")
    result = driver.search(
        load_definition("anchor", small | {"trials": 6, "max_gflops": 1}), tmp_path, tracking_uri, Spy()
    )
    assert [(run.error, run.state) for run in result.trials] == [("Too dear.", "failed")] * 6
    assert all(run.is_ruled_out for run in Search.open(tmp_path).runs)
    with pytest.raises(pretune.InputError, match="Every trial is above max_gflops"):
        pretune.load_prompt(tmp_path)


def test_only_the_runs_that_depend_on_what_has_changed_are_owed_again(small, tracking_uri, tmp_path):
    class Shrink(pretune.Part):
        name = "shrink"

        def loss(self, output, batch):
            return output.logits.square().mean()

    grid = small | {"sampler": "grid", "shrink": "[false, true]", "seeds": "[1, 2]"}
    driver.search(load_definition(None, grid, parts=[Shrink]), tmp_path, tracking_uri, Spy())
    search = Search.open(tmp_path)

    def owed_under(**changes):
        stages = owed(Search.of(search.folder, replace(search.manifest, **changes)))
        return [(run.role, run.number, run.params.get("shrink"), run.draw) for stage in stages for run in stage.runs]

    mended = search.manifest.code | {"part:shrink/helper": "new"}
    assert owed_under(code=mended) == [("trial", 4, True, 1), ("trial", 5, True, 2)]
    redrawn = {"ten": search.manifest.fingerprints["ten"] | {"16/2": "other"}}
    assert owed_under(fingerprints=redrawn) == [("trial", 4, False, 2), ("trial", 5, True, 2)]
    more_seeds = search.manifest.settings | {"seeds": [1, 2, 3]}
    assert owed_under(settings=more_seeds) == [("trial", 4, False, 3), ("trial", 5, True, 3)]
    assert len(owed_under(provenance=replace(search.manifest.provenance, image_precision="bfloat16"))) == len(
        search.runs
    )
    assert [*json.loads((tmp_path / "trials/0000/record.json").read_text())["results"]] == ["ten"]
