"""Steering together with kills, confirmation, folds, storage and failures."""

import shutil
from dataclasses import replace
from unittest.mock import MagicMock

import pytest
import test_steering
from test_steering import WIDE, stored
from watching import Spy

from pretune.config.request import load_definition
from pretune.decision.budget import Budget
from pretune.decision.plan import what_is_lacking
from pretune.search import driver
from pretune.search.sampling import Sampling
from pretune.store.run import Run, label

pytestmark = pytest.mark.usefixtures("without_onednn")

search, wider_name = test_steering.search, test_steering.wider_name

TWO_METHODS = {"method": ["coop", "pre"], "lr": WIDE, "equal_budget": "method"}


@pytest.fixture(autouse=True)
def _without_mlflow(monkeypatch):
    """It would take most of these searches' time."""
    monkeypatch.setattr(driver, "BufferedTracker", MagicMock())


def kill(search, at, **given):
    def act(run):
        if at(run):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        search(Spy(act), **given)


def test_a_confirmation_that_was_killed_finishes_without_the_method_that_an_edit_removed(search):
    given = {"trials": 1, "confirm": {"seeds": 2}}
    kill(search, lambda run: label(run) == "coop defaults, seed 2001", method=["coop", "pre"], **given)
    result = search(method="pre", **given)
    assert [each.name for each in result.verdict.standings if each.kind == "defaults"] == ["pre defaults"]
    assert (result.verdict.confirmed, what_is_lacking(stored(result))) == (True, None)


def test_a_refit_that_was_killed_ends_though_its_trial_no_longer_leads(search, ten):
    given = {"data": ten, "select_on": "base_folds", "trials": 2, "asha": False, **TWO_METHODS}
    kill(search, lambda run: (run.role, run.number) == ("refit", 1), **given)
    result = search(**given | {"equal_budget": None})
    assert (len(result.refits), what_is_lacking(stored(result))) == (2, None)


def test_a_grid_that_was_killed_and_narrowed_is_judged_on_all_its_seeds(search):
    given = {"sampler": "grid", "seeds": [1, 2]}
    kill(search, lambda run: label(run) == "trial 2", lr=[0.001, 0.002], **given)
    result = search(lr=[0.001], **given)
    assert (result.verdict.best.params["lr"], result.verdict.best.runs) == (0.001, 2)


def test_a_value_that_an_edit_leaves_to_the_data_differs_from_those_that_were_given(search):
    given = {"sampler": "grid", "lr": 0.002, "regularizer": "anchor", "confirm": {"seeds": 2}}
    search(template="the {}", **given | {"confirm": False})
    result = search(**given)
    assert [(each.params["template"] == "the {}", each.runs) for each in result.table if each.kind == "trial"] == [
        (True, 1),
        (False, 1),
    ]
    assert {run.state for run in result.confirmations} == {"complete"}


def test_defaults_are_confirmed_again_when_a_value_is_left_to_the_data(search):
    given = {"trials": 1, "regularizer": "anchor", "confirm": {"seeds": 2}}
    search(template="the {}", **given)
    [defaults] = [each for each in search(**given).verdict.standings if each.kind == "defaults"]
    assert defaults.params["template"] != "the {}"


def test_a_machine_that_missed_an_edit_learns_it_from_the_storage(search, tmp_path):
    storage = str(tmp_path / "storage")
    first = search(trials=1, storage=storage)
    shutil.move(first.out, tmp_path / "stale")
    search(trials=2, storage=storage, augment=["reference", "none"], enqueue=[{"augment": "none"}])
    shutil.rmtree(first.out)
    shutil.move(tmp_path / "stale", first.out)
    result = search(trials=2, storage=storage)
    assert [(trial.space, trial.params.get("augment")) for trial in result.trials] == [(1, "reference"), (2, "none")]
    assert len(stored(result).manifest.spaces) == 3


def test_a_backbone_that_has_left_the_space_may_be_deleted(search, clip_name, wider_name, tmp_path):
    copy = shutil.copytree(wider_name.removeprefix("local-dir:"), tmp_path / "copy")
    search(trials=1, backbone=[clip_name, f"local-dir:{copy}"], enqueue=[{"backbone": f"local-dir:{copy}"}])
    shutil.rmtree(copy)
    assert search(trials=2).finished


def test_two_listed_names_of_the_same_weights_keep_their_own_runs(search, clip_name, tmp_path):
    copy = f"local-dir:{shutil.copytree(clip_name.removeprefix('local-dir:'), tmp_path / 'copy')}"
    result = search(trials=1, backbone=[clip_name, copy], enqueue=[{"backbone": clip_name}])
    assert {run.params["backbone"] for run in stored(result).runs} == {clip_name}


def test_an_untrained_methods_defaults_run_again_on_another_first_augmentation(search):
    given = {"trials": 1, "method": "frozen", "head": "gda", "epochs": None, "lr": None}
    search(augment=["none", "light"], **given)
    result = search(augment=["light", "none"], **given)
    assert [each.params["augment"] for each in result.verdict.standings if each.kind == "defaults"] == ["light"]


def test_a_trial_on_folds_is_held_to_its_cost_among_all_the_classes(search, ten):
    given = {"data": ten, "trials": 1, "fusion": "add", "select_on": "base_folds"}
    free = search(**given)
    shutil.rmtree(free.out)
    limited = search(max_gflops=0.999 * free.winner.cost.flops / 1e9, **given)
    assert [(trial.state, trial.epochs) for trial in limited.trials] == [("failed", 0)]


def test_a_choice_of_augmentations_departs_from_the_papers_protocol(search, ten):
    given = {"data": ten, "trials": 1, "protocol": "paper", "views": "all"}
    assert search(**given).provenance.departures == []
    assert search(augment=["reference", "none"], **given).provenance.departures == ["augment=none"]


def trial(number, method, state, seconds=0.0):
    return Run("trial", number, {"method": method}, 0, state=state, seconds=seconds)


def test_an_equal_budget_plans_for_the_trials_that_a_value_has_already_had_too_many():
    definition = load_definition(None, TWO_METHODS | {"trials": 4})
    assert (
        Budget(
            definition.settings, definition.space, [trial(number, "coop", "complete") for number in range(3)]
        ).planned()
        == 5
    )


def test_failed_and_untimed_trials_say_nothing_of_how_many_more_fit_in_the_time():
    definition = load_definition(None, TWO_METHODS | {"equal_time": "60s"})

    def left(*trials):
        return Budget(definition.settings, definition.space, trials).left("pre")

    assert left(trial(0, "pre", "failed", 0.01), trial(1, "pre", "running")) == 0
    assert left(trial(0, "pre", "complete"), trial(1, "pre", "complete", 20)) == 2
    assert left(trial(0, "pre", "failed", 61)) == 0


def test_a_value_that_fails_at_once_lets_the_others_have_their_turn():
    definition = load_definition(None, TWO_METHODS | {"equal_time": "60s"})
    sampling = Sampling(definition.space, definition.settings, [trial(0, "coop", "failed")])
    assert sampling.propose(1)[0]["method"] == "pre"


def test_an_enqueued_configuration_waits_only_for_the_values_that_it_applies_to():
    given = {"method": ["coop", "kgcoop"], "regularizer_weight": [1, 8], "enqueue": [{"regularizer_weight": 8}]}
    definition = load_definition(None, TWO_METHODS | given | {"trials": 2})
    sampling = Sampling(definition.space, definition.settings, [])
    for number in range(2):
        sampling.hear(replace(trial(number, "", "failed"), params=sampling.propose(number)[0]))
    assert sampling.unrun == []
