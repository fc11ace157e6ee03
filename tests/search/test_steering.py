"""Searches that are edited, that vary their features, and that share their budget. They train in this process."""

import json
import shutil
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest
import tiny
import yaml
from watching import Spy, story

import pretune
from pretune.config.request import load_definition
from pretune.decision.budget import Budget
from pretune.decision.groups import leaders_of
from pretune.decision.plan import what_is_lacking
from pretune.decision.search import Search
from pretune.errors import InputError
from pretune.model.prompt import Prompt
from pretune.search import driver
from pretune.search.sampling import Sampling
from pretune.store.run import Run
from pretune.training.workers import InProcessExecutor

pytestmark = pytest.mark.usefixtures("without_onednn")

NARROW, WIDE = {"low": 0.001, "high": 0.004}, {"low": 0.001, "high": 0.1}


class Encodings(Spy):
    """Notes the runs that had started by each time that images were read."""

    def __init__(self):
        super().__init__()
        self.encoded_after = []

    def images(self, doing, done, total):
        if doing.startswith("Encoding") and done == 0:
            self.encoded_after.append([*self.started])


@pytest.fixture
def search(clip_name, images, tracking_uri, tmp_path):
    small = {"data": images, "backbone": clip_name, "epochs": 3, "views": 2, "trials": 3, "concurrency": 1}

    def search(observer=None, space=None, **overrides):
        definition = load_definition(space, small | ({} if space else {"lr": NARROW}) | overrides)
        return driver.search(
            definition, tmp_path / "out", tracking_uri, observer or Spy(), executor=InProcessExecutor(gpu=False)
        )

    return search


@pytest.fixture(scope="module")
def wider_name(tmp_path_factory):
    return tiny.write_open_clip(tmp_path_factory.mktemp("wider"), seed=1, vision={"layers": 4})


def stored(result):
    return Search.open(Path(result.out))


def test_a_widened_space_goes_on_in_its_folder_which_keeps_each_version(search):
    first = search()
    given = {"lr": WIDE, "encoder": ["bilstm", "mlp"], "enqueue": [{"lr": 0.05, "encoder": "mlp"}], "trials": 5}
    wider = search(spy := Spy(), **given)
    assert spy.started == ["trial 3", "trial 4"]
    assert story(wider)[:3] == story(first)
    assert [(trial.space, trial.params["lr"]) for trial in wider.trials[2:4]] == [
        (1, first.trials[2].params["lr"]),
        (2, 0.05),
    ]
    assert any("version 2" in note and 'encoder was unset and is now ["bilstm", "mlp"]' in note for note in spy.notes)

    search(spy := Spy(), **given)
    assert spy.started == []
    assert [each.parameters["lr"]["high"] for each in stored(wider).manifest.spaces] == [0.004, 0.1]


def test_a_trial_that_a_narrowed_space_has_left_can_still_be_confirmed_and_win(search):
    first = search(trials=1, lr=0.01, init="one red", context_length=[2], regularizer="anchor", template="the {}")
    narrowed = search(trials=2, confirm={"top": 2, "seeds": 2})
    reruns = [run for run in narrowed.confirmations if run.source == 0]
    assert [(run.state, run.params) for run in reruns] == [("complete", first.trials[0].params)] * 2
    assert "trial 0" in [each.name for each in narrowed.verdict.standings]
    assert what_is_lacking(stored(narrowed)) is None


def test_defaults_run_again_under_changed_fixed_values_and_the_earlier_ones_retire(search):
    search(trials=1, confirm={"seeds": 2})
    longer = search(spy := Spy(), trials=1, epochs=4, confirm={"seeds": 2})
    assert spy.started == ["pre defaults", "pre defaults, seed 1001", "pre defaults, seed 2001", "ensemble of 2 seeds"]
    defaults = [each for each in longer.verdict.standings if each.kind == "defaults"]
    assert [(each.params["epochs"], each.runs) for each in defaults] == [(4, 2)]

    back = search(spy := Spy(), trials=1, confirm={"seeds": 2})
    assert spy.started == []
    assert [run.params.get("epochs") for run in back.baselines] == [None, 3]


def test_an_edited_grid_runs_only_its_new_cells(search):
    search(sampler="grid", lr=[0.001, 0.002])
    edited = search(spy := Spy(), sampler="grid", lr=[0.002, 0.003])
    assert spy.started == ["trial 2"]
    assert [each.params["lr"] for each in edited.table if each.kind == "trial"] == [0.001, 0.002, 0.003]
    assert (stored(edited).planned, what_is_lacking(stored(edited))) == (3, None)


def test_earlier_trials_inform_the_sampler_with_the_values_that_the_space_still_has():
    definition = load_definition(None, {"lr": NARROW, "encoder": ["mlp", "bilstm"], "residual": [True, False]})
    params = definition.registry.configure({"lr": 0.05, "encoder": "mlp"})
    study = Sampling(definition.space, definition.settings, [Run("trial", 0, params, 0, state="failed")])._studies[None]
    assert [trial.params for trial in study.optuna.trials] == [{"encoder": "mlp", "residual": True}]


def test_what_breaks_comparison_is_refused_and_an_enqueued_run_without_a_trial_is_named(search, wider_name):
    search(trials=1)
    for change in ({"shots": 2}, {"protocol": "paper"}, {"objective": "new"}, {"val_shots": 1}):
        with pytest.raises(InputError, match=f"{next(iter(change))}: was"):
            search(**change)
    for change in ({"augment": "none"}, {"backbone": wider_name}):
        with pytest.raises(InputError, match="list them in brackets"):
            search(**change)
    search(spy := Spy(), trials=1, enqueue=[{"lr": 0.003}])
    assert 'No trial is left for the enqueued {"lr": 0.003}. Raise --trials.' in spy.notes


def test_each_backbone_and_augmentation_is_encoded_once_when_a_trial_first_needs_it(
    search, clip_name, wider_name, tmp_path, monkeypatch
):
    monkeypatch.setenv("PRETUNE_CACHE", str(tmp_path / "cache"))
    order = [(clip_name, "none"), (wider_name, "light"), (clip_name, "none"), (wider_name, "light")]
    enqueue = [{"backbone": name, "augment": augment, "lr": 0.001 * at} for at, (name, augment) in enumerate(order, 1)]
    given = {"backbone": [clip_name, wider_name], "augment": ["none", "light", "mild"], "enqueue": enqueue}
    result = search(spy := Encodings(), trials=4, asha=False, **given)
    assert spy.encoded_after == [[], ["zero-shot", "pre defaults", "trial 0"]]
    assert [Prompt.load(Path(trial.prompt)).backbone.name for trial in result.trials] == [name for name, _ in order]
    assert [trial.views for trial in result.trials] == [1, 2, 1, 2]
    zero_shot = [run for run in result.baselines if run.params["method"] == "zeroshot"]
    assert [run.params["backbone"] for run in zero_shot] == [clip_name, wider_name]
    assert zero_shot[0].cost.flops < zero_shot[1].cost.flops

    search(spy := Spy(), trials=4, asha=False, **given)
    assert spy.started == []


def test_a_confirmed_run_of_another_variant_is_what_its_exported_configuration_trains(
    search, cli, clip_name, wider_name, tmp_path
):
    given = {"backbone": [clip_name, wider_name], "augment": ["none", "light"], "confirm": {"seeds": 2}}
    result = search(trials=1, enqueue=[{"backbone": wider_name, "augment": "light"}], **given)
    rerun = next(run for run in result.confirmations if run.source == 0)
    settings = {"data": stored(result).settings.data, "views": 2, "seed": rerun.seed}
    alone = pretune.run_training(overrides=settings | rerun.params, out=tmp_path / "alone")
    assert (alone.val, alone.test, alone.cost.flops) == (rerun.val, rerun.test, rerun.cost.flops)

    for rivals in ("confirmations", "baselines"):
        shutil.rmtree(Path(result.out, rivals))
    cli("export", result.out, "--out", tmp_path / "export")
    config = yaml.safe_load((tmp_path / "export/config.yaml").read_text())
    assert (config["backbone"], config["augment"]) == (wider_name, "light")


def test_a_setting_becomes_a_choice_and_stays_one_though_its_weights_move(search, clip_name, wider_name, tmp_path):
    search(trials=1)
    both = search(spy := Spy(), trials=1, backbone=[clip_name, wider_name], augment=["reference", "none"])
    assert spy.started == []
    assert both.trials[0].params.items() >= {"backbone": clip_name, "augment": "reference"}.items()

    moved = f"local-dir:{shutil.copytree(clip_name.removeprefix('local-dir:'), tmp_path / 'moved')}"
    assert search(spy := Spy(), trials=1, backbone=moved).trials[0].params["backbone"] == moved
    assert spy.started == []
    only_new = search(trials=2, backbone=wider_name, confirm={"seeds": 2}, asha=True)
    assert only_new.trials[1].params["backbone"] == wider_name
    assert {run.state for run in only_new.confirmations} == {"complete"}

    tiny.write_open_clip(tmp_path / "moved", seed=2)
    with pytest.raises(InputError, match="are not those that this search has used"):
        search(backbone=moved)


def test_a_choice_of_backbones_reads_the_same_wherever_it_is_written(tmp_path):
    names = ["ViT-B-16:openai", "hf-hub:google/siglip-base-patch16-224"]
    definition = load_definition(None, {"backbone": f"[{', '.join(names)}]"})
    (tmp_path / "again.yaml").write_text(yaml.safe_dump(definition.as_document()))
    assert definition.as_document()["parameters"] == {"backbone": names}
    assert load_definition(tmp_path / "again.yaml", {}).identity() == definition.identity()
    assert load_definition(tmp_path / "again.yaml", {"backbone": names[1]}).backbones == names[1:]


@pytest.mark.parametrize("objective", ["base", "new", "all"])
def test_the_objective_ranks_prunes_and_compares(search, objective):
    result = search(objective=objective, lr=WIDE)
    assert all(run.objective == getattr(run.val, objective) for run in result.trials + result.baselines)
    assert (result.verdict.metric, result.verdict.val_metric) == (objective, objective)
    [against] = [each for each in result.verdict.comparisons if each.kind == "defaults"]
    lead = getattr(result.best.test, objective) - getattr(result.baselines[1].test, objective)
    assert against.difference == pytest.approx(lead, abs=0.015)  # each of the three is rounded
    assert against.low <= against.difference <= against.high


def test_a_limit_on_cost_rules_out_a_backbone_unencoded_and_a_trial_untrained(search, clip_name, wider_name, tmp_path):
    free = search(sampler="grid", lr=0.002, fusion=["none", "add"])
    cheap, dear = (trial.cost.flops / 1e9 for trial in free.trials)
    shutil.rmtree(free.out)
    given = {"backbone": [wider_name, clip_name], "fusion": ["none", "add"], "max_gflops": cheap * 1.01}
    limited = search(spy := Spy(), sampler="grid", lr=0.002, **given)
    assert [(trial.state, trial.epochs) for trial in limited.trials] == [("complete", 3), ("failed", 0)]
    assert f"{dear:.4g} GFLOPs an image" in limited.trials[1].error
    assert story(limited)[0][-1] == story(free)[0][-1]
    assert any(note.startswith(f"{wider_name} is ruled out") for note in spy.notes)
    assert what_is_lacking(stored(limited)) is None

    shutil.rmtree(free.out)
    with pytest.raises(InputError, match="Raise max_gflops"):
        search(max_gflops=cheap / 2)


def test_each_method_gets_as_many_trials_its_own_rungs_and_a_row_under_its_name(search):
    methods = ["coop", "pre", "kgcoop", "prograd"]
    result = search(Spy(), "methods", trials=7, epochs=4, confirm=False)
    assert [trial.params["method"] for trial in result.trials] == methods * 2
    assert all(trial.state == "complete" for trial in result.trials[:4])
    assert {each.name for each in result.verdict.standings if each.kind == "trial"} == {*methods}

    confirmed = search(Spy(), "methods", trials=8, epochs=4, confirm={"seeds": 2})
    rows = {each.name: each for each in confirmed.verdict.standings if each.kind == "trial"}
    for method in methods:
        own = [trial for trial in result.trials if trial.params["method"] == method and trial.state == "complete"]
        assert rows[method].runs == 2
        assert result.trials[rows[method].trial].objective == max(trial.objective for trial in own)
    rivals = {each.rival for each in confirmed.verdict.comparisons}
    assert {*methods} - rivals <= {confirmed.verdict.best.name}


def test_an_added_value_catches_up(search):
    search(method=["coop", "pre"], equal_budget="method", trials=2)
    result = search(method=["coop", "pre", "kgcoop"], equal_budget="method", trials=6)
    assert [trial.params["method"] for trial in result.trials] == ["coop", "pre", "kgcoop", "coop", "pre", "kgcoop"]


def test_a_budget_of_time_gives_a_cheap_value_more_trials(search, monkeypatch):
    report = driver.SearchQueue.report
    monkeypatch.setattr(
        driver.SearchQueue, "report", lambda queue, run, news: report(queue, run, replace(news, seconds=1))
    )
    given = {"epochs": [2, 6], "equal_budget": "epochs", "equal_time": "6s", "asha": False, "concurrency": 4}
    result = search(**given)
    assert Counter(trial.params["epochs"] for trial in result.trials) == {2: 3, 6: 1}
    assert (result.finished, what_is_lacking(stored(result))) == (True, None)
    assert {each.name for each in result.verdict.standings} >= {"epochs=2", "epochs=6"}


def test_a_value_that_only_fails_does_not_spend_its_time_for_ever():
    definition = load_definition(
        None, {"method": ["coop", "pre"], "lr": WIDE, "equal_budget": "method", "equal_time": "1h"}
    )
    failed = [Run("trial", number, {"method": "pre"}, 0, state="failed", seconds=0.1) for number in range(5)]
    assert Budget(definition.settings, definition.space, failed[:4]).left("pre") > 0
    assert Budget(definition.settings, definition.space, failed).left("pre") == 0


def test_trials_that_share_a_pass_share_its_time(search):
    result = search(trials=4, concurrency=4, asha=False, epochs=10)
    runs = [run for run in stored(result).runs if run.role == "trial"]
    assert all(run.seconds > 0 for run in runs)
    assert sum(each.seconds for each in runs) <= max(each.ended for each in runs) - runs[0].started


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"equal_budget": "metod", "method": ["coop", "pre"]}, "Did you mean 'method'"),
        ({"equal_budget": "lr", "lr": WIDE}, "not a parameter with a list of values"),
        ({"equal_budget": "shared", "shared": [True, False], "method": ["coop", "pre"]}, "must apply to every trial"),
        ({"equal_time": "5m"}, "as in equal_budget: method"),
        ({"objective": "new", "base_classes": "all"}, "no new classes"),
        ({"objective": "all", "select_on": "base"}, "sees no new class"),
        ({"backbone": ["ViT-B-16:openai", "local-dir:/nowhere"]}, "there is no folder /nowhere"),
        ({"augment": ["none", "heavy"]}, "'heavy' is not known"),
        ({"enqueue": [{"augment": "mild"}]}, "outside the space"),
    ],
    ids=lambda value: json.dumps(value)[:40],
)
def test_steering_that_cannot_work_is_refused(given, message):
    with pytest.raises(InputError, match=message):
        load_definition(None, given)


def test_one_method_of_the_methods_space_needs_no_equal_budget():
    definition = load_definition("methods", {"method": "pre", "trials": 5})
    assert (definition.settings.equal_budget, definition.settings.trials) == (None, 5)


def test_leaders_really_differ_unless_that_is_turned_off():
    from test_study import ended

    definition = load_definition(None, {"lr": WIDE | {"log": True}, "shared": [True, False]})
    given = [(0.00106, True), (0.00107, True), (0.00107, False), (0.0012, False), (0.01, True)]
    trials = [ended(at, {"lr": lr, "shared": shared, "epochs": 5}, 90 - at) for at, (lr, shared) in enumerate(given)]
    assert [each.number for each in leaders_of(trials, definition.settings, definition.space)] == [0, 2, 4]
    alike = replace(definition.settings, distinct_leaders=False)
    assert [each.number for each in leaders_of(trials, alike, definition.space)] == [0, 1, 2]
