"""Sampling, rungs and resources, on a made-up objective and without a cluster."""

import math
import random
from itertools import pairwise
from statistics import median
from types import SimpleNamespace

import pytest
from optuna.trial import TrialState

from pretune.cluster.executor import allocate, count_cards
from pretune.config.request import load_definition
from pretune.config.settings import Settings
from pretune.decision.budget import rung_epochs
from pretune.errors import InputError
from pretune.kinds import OneOf
from pretune.parts.core.registry import BUILT_IN
from pretune.results import EpochScore, Provenance, Result, Score
from pretune.search.sampling import Asha, Study
from pretune.store.run import Run, ranked


def distance(params):
    return abs(math.log10(params["lr"] / 0.02)) + (params.get("encoder") != "mlp")


def ended(number, params, objective, state="complete", epoch=None, proposer=None):
    curve = [EpochScore(epoch or params["epochs"], 0.0, Score(), objective)]
    result = Result(Score(), Score(), objective, 0, 0, None, Provenance())
    return Run("trial", number, params, 0, proposer, state, curve=curve, results={"data": result})


def study_of(definition, records):
    return Study(
        definition.space, definition.settings, records, definition.settings.enqueue or [], definition.settings.trials
    )


def optimise(definition, earlier=(), until=None):
    runs = list(earlier)
    study = study_of(definition, runs)
    for number in range(len(runs), until or definition.settings.trials):
        if (proposal := study.ask(number)) is None:
            break
        runs.append(ended(number, proposal[0], -distance(proposal[0]), proposer=proposal[1]))
        study.tell(runs[-1])
    return runs


def test_a_parameter_is_sampled_only_where_it_applies():
    overrides = {"layers": {"low": 1, "high": 2}, "dropout": [0.1, 0.2], "trials": 30, "sampler": "random"}
    configurations = [run.params for run in optimise(load_definition("pre", overrides))]
    assert {params["encoder"] for params in configurations} == {"bilstm", "transformer", "mlp"}
    for params in configurations:
        assert ("bottleneck" in params) == (params["encoder"] == "mlp")
        assert ("dropout" in params) == (params["encoder"] != "bilstm" or params["layers"] == 2)
        assert 1e-3 <= params["lr"] <= 0.1


@pytest.mark.parametrize("sampler", ["tpe", "random"])
def test_a_small_space_is_run_once_over_and_then_ends(sampler):
    definition = load_definition("pre", {"lr": 0.01, "context_length": 4, "trials": 40, "sampler": sampler})
    runs = optimise(definition, optimise(definition, until=10))
    assert len(runs) == len({str(run.params) for run in runs}) == (1 + 1 + 4) * 2 * 2


def test_two_methods_that_are_overridden_into_agreement_run_once():
    definition = load_definition(None, {"method": ["coop", "pre"], "encoder": ["none", "bilstm"], "epochs": 5})
    assert sorted(run.params["encoder"] for run in optimise(definition)) == ["bilstm", "none"]
    assert [params["encoder"] for params in definition.space.baselines()] == ["none", "bilstm"]


@pytest.mark.parametrize(("trials", "at_random"), [(3, 3), (12, 4), (40, 10), (100, 20)])
def test_tpe_proposes_most_trials(trials, at_random):
    runs = optimise(load_definition("pre", {"trials": trials}))
    assert [run.proposer for run in runs] == ["random"] * at_random + ["tpe"] * (trials - at_random)


def test_tpe_learns_where_random_sampling_does_not():
    def late_distance(sampler):
        runs = [optimise(load_definition("pre", {"trials": 32, "sampler": sampler, "seed": seed})) for seed in range(3)]
        return median(distance(run.params) for records in runs for run in records[16:])

    assert late_distance("tpe") < 0.5 * late_distance("random")


def test_proposals_keep_their_distance_from_earlier_runs():
    definition = load_definition(None, {"lr": {"low": 1e-3, "high": 0.1, "log": True}, "trials": 10})
    rates = sorted(run.params["lr"] for run in optimise(definition))
    assert min(higher / lower for lower, higher in pairwise(rates)) > 1.1


def test_the_random_start_leans_towards_cheap_trials_unless_sampling_is_random():
    def short_share(sampler):
        given = {"epochs": [5, 200], "lr": {"low": 1e-3, "high": 0.1}, "trials": 4, "sampler": sampler}
        epochs = [
            each.params["epochs"]
            for seed in range(25)
            for each in optimise(load_definition(None, given | {"seed": seed}))
        ]
        return epochs.count(5) / len(epochs)

    assert 0.4 < short_share("random") < 0.6 < short_share("tpe") < 0.85


def test_tpe_is_not_drawn_to_where_trials_fail():
    late = []
    for seed in range(4):
        definition = load_definition("pre", {"trials": 24, "seed": seed})
        study = study_of(definition, [])
        for number in range(24):
            params, _ = study.ask(number)
            fails = params["lr"] > 0.025  # 30% of the range
            study.tell(
                Run("trial", number, params, 0, state="failed") if fails else ended(number, params, -distance(params))
            )
            late += [fails] * (number >= 12)
    assert sum(late) / len(late) < 0.5  # nearly all fail if Optuna is told of them as failures


def test_a_rebuilt_study_proposes_what_an_uninterrupted_one_would():
    definition = load_definition("pre", {})
    assert optimise(definition, optimise(definition, until=7)) == optimise(definition)


def test_optuna_knows_pruned_trials_and_they_are_never_the_best():
    definition = load_definition("pre", {})
    first, second, third = (run.params for run in optimise(definition, until=3))
    runs = [
        ended(0, first, 50.0),
        ended(1, second, 90.0, "pruned", 6),
        Run("trial", 2, third, 0, state="failed"),
    ]
    study = study_of(definition, runs).optuna
    assert [trial.state for trial in study.trials] == [TrialState.COMPLETE, TrialState.PRUNED, TrialState.PRUNED]
    assert [trial.intermediate_values for trial in study.trials[1:]] == [{0: 90.0}, {}]
    assert study.best_trial.number == 0
    assert ranked(runs) == runs[:1]


@pytest.mark.parametrize(
    ("epochs", "settings", "expected"),
    [
        (12, Settings(), [3, 5, 10]),
        (50, Settings(first_rung=0.33), [17, 33]),
        (3, Settings(), [2, 2]),
        (2, Settings(), []),
        (100, Settings(first_rung=0.07, reduction=3), [7, 21, 63]),
        (10, Settings(first_rung=0.05), [2, 2, 2, 4, 8]),
        (12, Settings(asha=False), []),
    ],
)
def test_rungs_lie_after_the_warm_up_and_before_the_end(epochs, settings, expected):
    assert rung_epochs(Run("trial", 0, {"epochs": epochs}, 0), settings) == expected
    assert rung_epochs(Run("baseline", 0, {"epochs": epochs}, 0), settings) == []


def test_asha_remembers_earlier_trials_and_compares_shares_of_a_schedule():
    asha = Asha(Settings(), [ended(0, {"epochs": 12}, 60.0, "pruned", epoch=3)])
    assert not asha.passes(1, 0, 59.0)
    assert asha.passes(2, 0, 61.0)
    assert asha.passes(2, 1, 10.0)
    assert not asha.passes(3, 1, 9.0)
    assert [asha.passes(trial, 0, 90.0) for trial in (4, 5, 6)] == [True] * 3
    assert asha.passes(2, 0, 61.0)  # again, as after its worker's death


@pytest.mark.parametrize("reduction", [2, 3])
def test_asha_decides_as_rays_own_scheduler_does(reduction):
    from ray.tune.schedulers import ASHAScheduler

    ours, generator, decisions = Asha(Settings(reduction=reduction), []), random.Random(0), []
    theirs = ASHAScheduler("epoch", "objective", "max", max_t=reduction**3, reduction_factor=reduction)
    for number in range(100):
        theirs.on_trial_add(None, trial := SimpleNamespace(trial_id=number))
        for rung in range(3):
            objective = generator.randrange(20)
            decision = theirs.on_trial_result(None, trial, {"epoch": reduction**rung, "objective": objective})
            decisions.append(ours.passes(number, rung, objective))
            assert decisions[-1] == (decision == "CONTINUE")
            if not decisions[-1]:
                break
    assert set(decisions) == {True, False}


@pytest.mark.parametrize(
    ("settings", "nodes", "expected"),
    [
        (Settings(trials=12), [{"CPU": 2}], (2, 0, 1)),
        (Settings(trials=12), [{"CPU": 1}], (1, 0, 1)),
        (Settings(trials=12), [{"CPU": 16}], (5, 0, 3)),
        (Settings(trials=12, concurrency=2), [{"CPU": 2}], (1, 0, 2)),
        (Settings(trials=100), [{"CPU": 16, "GPU": 1}], (2, 0.25, 4)),
        (Settings(trials=100), [{"CPU": 6, "GPU": 1}], (1, 0.25, 4)),
        (Settings(trials=100), [{"CPU": 2, "GPU": 1}], (0.5, 0.25, 4)),
        (Settings(trials=100), [{"CPU": 4}, {"CPU": 16, "GPU": 2}], (2, 0.25, 8)),
        (Settings(trials=12), [{"CPU": 64, "GPU": 8}], (2, 1, 4)),
        (Settings(trials=24), [{"CPU": 64, "GPU": 8}], (2, 1, 8)),
        (Settings(trials=12, enqueue=[{"lr": 1}] * 6), [{"CPU": 64, "GPU": 8}], (2, 1, 8)),
        (Settings(trials=48), [{"CPU": 32, "GPU": 4}] * 2, (2, 1, 8)),
        (Settings(trials=24), [{"CPU": 32, "GPU": 2}], (2, 0.33, 6)),
        (Settings(trials=100, device="cpu"), [{"CPU": 4, "GPU": 1}], (2, 0, 2)),
        (Settings(trials=100, gpu=0), [{"CPU": 4, "GPU": 1}], (2, 0, 2)),
        (Settings(trials=100, gpu=1), [{"CPU": 8, "GPU": 2}], (2, 1, 2)),
    ],
)
def test_resources_come_from_the_cluster(settings, nodes, expected):
    share = allocate(settings, nodes)
    assert (share.cpu, share.gpu, min(share.slots(nodes), settings.trials_at_once(count_cards(nodes)))) == expected


@pytest.mark.parametrize(("trials", "cards", "workers"), [(24, 1, 1), (24, 4, 4), (128, 1, 2), (1000, 1, 4)])
def test_a_pass_is_filled_before_a_card_gets_a_second_worker(trials, cards, workers):
    nodes = [{"CPU": 64, "GPU": cards}]
    assert allocate(Settings(trials=trials), nodes, shares_passes=True).slots(nodes) == workers


@pytest.mark.parametrize("settings", [Settings(cpu=64), Settings(gpu=0.5), Settings(device="cuda")])
def test_a_request_that_no_node_can_meet_names_the_largest(settings):
    nodes = [{"CPU": 8}, {"CPU": 4}]
    share = allocate(settings, nodes)
    assert share.slots(nodes) == 0
    assert "the largest node has 8 cores and 0 GPUs" in str(share.unmet(nodes))


@pytest.mark.parametrize(
    "given",
    [
        {"method": ["zeroshot", "coop"], "epochs": 50},
        {"method": ["ivlp", "maple"], "vision": "coupled", "lr": 0.01, "epochs": 5},
    ],
)
def test_methods_that_differ_only_by_their_presets_both_run(given):
    space = load_definition(None, given).space
    assert len({space.identity(params) for params in space.corners()}) == 2


def test_few_configurations_show_each_part_with_each_of_its_own_values():
    given = {name: [*each.kind.names] for name, each in BUILT_IN.parameters.items() if isinstance(each.kind, OneOf)}
    del given["based_on"]
    given["method"] = ["coop", "pre", "maple", "gda", "lora"]
    space = load_definition(
        None, given | {"depth": [1, 3], "ensemble": [True, False], "template": ["a {}", "the {}"]}
    ).space
    shown = [*space.part_by_part()]
    assert {(each.get("vision"), each.get("depth")) for each in shown} >= {("coupled", 3), ("independent", 1)}
    assert {(each.get("regularizer"), each.get("template")) for each in shown} >= {("self", "the {}"), ("self", None)}
    assert len(shown) < 2000 < space.count(4000)


ENQUEUED = {"encoder": ["none", "mlp", "bilstm"], "lr": {"low": 1e-3, "high": 0.1}, "trials": 6}


def test_enqueued_configurations_run_first_and_once_and_the_rest_of_them_is_sampled():
    definition = load_definition(None, ENQUEUED | {"enqueue": [{"encoder": "mlp", "lr": 0.05}, {"encoder": "none"}]})
    whole = optimise(definition)
    assert [run.proposer for run in whole[:3]] == ["enqueue", "enqueue", "random"]
    assert [run.params["encoder"] for run in whole[:2]] == ["mlp", "none"]
    assert whole[0].params["lr"] == 0.05 != whole[1].params["lr"]
    assert [run.params for run in optimise(definition, optimise(definition, until=1))] == [
        each.params for each in whole
    ]

    later = load_definition(None, ENQUEUED | {"trials": 8, "enqueue": [{"encoder": "mlp", "lr": 0.05}, {"lr": 0.007}]})
    assert later.identity() == definition.identity()
    added = optimise(later, whole)[6:]
    assert ([run.proposer for run in added], added[0].params["lr"]) == (["enqueue", "tpe"], 0.007)


@pytest.mark.parametrize(
    ("enqueue", "message"),
    [
        ([{"lr": 0.5}], "lr: 0.5 is outside the space"),
        ([{"epochs": 5}], "epochs: 5 is outside the space"),
        ([{"encodr": "mlp"}], "encodr is no parameter. Did you mean"),
        ([{"lr": [0.01, 0.02]}], "lr: got a list"),
        (["mlp"], "a list of maps"),
    ],
    ids=str,
)
def test_an_enqueued_value_must_lie_in_the_space(enqueue, message):
    with pytest.raises(InputError, match=message):
        load_definition(None, ENQUEUED | {"enqueue": enqueue})


def test_an_enqueued_configuration_gets_a_method_under_which_its_values_apply():
    enqueue = [{"method": "gda", "lr": 0.05}, {"encoder": "mlp", "lr": 0.02}]
    definition = load_definition(
        None, ENQUEUED | {"method": ["gda", "clap", "tip_adapter", "coop"], "enqueue": enqueue}
    )
    study = study_of(definition, [])
    (first, _), (second, proposer) = study.ask(0), study.ask(1)
    assert (first["method"], second["method"], second["lr"], proposer) == ("gda", "coop", 0.02, "enqueue")
    assert definition.notes == ["enqueue: lr is dropped where the other values leave it idle."]


def test_an_enqueued_configuration_runs_though_another_trial_has_its_values():
    first = optimise(load_definition(None, ENQUEUED | {"encoder": "mlp", "shared": [True, False], "trials": 4}))
    enqueue = [{"shared": True, "lr": 0.05}, {"shared": True}]
    definition = load_definition(
        None, ENQUEUED | {"encoder": "mlp", "shared": [True, False], "trials": 7, "enqueue": enqueue}
    )
    assert any(run.params["shared"] for run in first)
    assert [run.proposer for run in optimise(definition, first)[4:]] == ["enqueue", "enqueue", "tpe"]


def test_an_override_wins_over_an_enqueued_value(tmp_path):
    (tmp_path / "space.yaml").write_text(
        "enqueue: [{encoder: mlp, lr: 0.01}]\nparameters: {encoder: mlp, lr: [0.01, 1]}"
    )
    assert load_definition(tmp_path / "space.yaml", {"encoder": "none"}).settings.enqueue == [{"lr": 0.01}]
