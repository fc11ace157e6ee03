"""Searches that begin with a portfolio, run for a time, and end with an ensemble."""

import base64
import json
import shutil
from dataclasses import astuple
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import pandas
import pytest
import tiny
import torch
import yaml
from mlflow import MlflowClient, pyfunc

import pretune
from pretune.config.request import Request, Stored, load_definition
from pretune.errors import InputError
from pretune.features.images import ImageTowers
from pretune.model.prompt import Prompt
from pretune.search import driver, queue
from pretune.search.preparation import VariantInputs

pytestmark = pytest.mark.usefixtures("in_process", "without_onednn", "rough_probe")

TOWER = {"method": "mmrl", "tuning_from": 2, "batch_size": 8}
PORTFOLIO = [
    {"method": "frozen", "unseen_centring": 0.5},
    {"method": "coop", "lr": 0.02},
    {"method": "tcp", "tcp_layer": 2},
    TOWER,
]


@pytest.fixture(scope="module")
def search(deep_clip, ten, tracking_uri, tmp_path_factory):
    file = tmp_path_factory.mktemp("space") / "mine.yaml"
    parameters = {"method": "coop", "epochs": 2, "lr": {"low": 0.001, "high": 0.1, "log": True}}
    settings = {"data": str(ten), "backbone": deep_clip.identity.name, "views": 2, "concurrency": 1, "asha": False}
    file.write_text(yaml.safe_dump(settings | {"portfolio": PORTFOLIO, "trials": 4, "parameters": parameters}))

    def search(out=None, **overrides):
        out = out or tmp_path_factory.mktemp("out")
        return pretune.run_search(file, overrides=overrides, out=out, tracking_uri=tracking_uri)

    search.file = file
    return search


@pytest.fixture(scope="module")
def averaged(search):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("pretune.cluster.executor.RayExecutor.run", driver.InProcessExecutor(gpu=False).run)
        return search(members=4)


@pytest.fixture
def copy(averaged, tmp_path):
    return shutil.copytree(averaged.out, tmp_path / "copy")


def test_the_portfolio_runs_first_and_in_order_though_it_lies_outside_the_space(averaged):
    for trial, given in zip(averaged.trials, PORTFOLIO, strict=True):
        assert given.items() <= trial.params.items()
    assert [trial.epochs for trial in averaged.trials] == [0, 2, 2, 2]
    assert averaged.trials[3].params["augment"] == "mild"


def test_the_ensemble_is_the_winner_and_its_folder_gives_its_scores(averaged, ten, tracking_uri):
    winner, [verdict] = averaged.winner, averaged.verdict.ensembles
    assert (winner.role, sorted(winner.members)) == ("ensemble", [("trial", number) for number in range(4)])
    assert (averaged.finished, averaged.ensembles, verdict.is_winner, verdict.has_more_shots) == (
        True,
        [winner],
        True,
        False,
    )
    assert averaged.verdict.best.trial == averaged.best.number
    assert verdict.comparisons[0].difference == pytest.approx(winner.test.h - averaged.best.test.h, abs=0.011)
    assert winner.cost.flops > max(trial.cost.flops for trial in averaged.trials)
    assert astuple(pretune.load_prompt(averaged.out).evaluate(ten).test) == astuple(winner.test)
    client = MlflowClient(tracking_uri)
    assert client.get_run(averaged.run_id).data.tags["pretune.winner"] == winner.run_id
    assert client.get_run(winner.run_id).data.metrics["test/h"] == winner.test.h


def test_every_command_takes_it(averaged, copy, cli):
    assert "ensemble of 4 trials" in cli("status", copy).stdout
    assert "only one of them is shown" in cli("explain", copy).stderr
    compared = json.loads(cli("compare", copy, copy / "trials/0001", "--json").stdout)
    assert compared["scores"]["h"]["a"] == averaged.winner.test.h
    cli("report", copy)
    assert "Winner: the ensemble of 4 trials" in (copy / "report/report.html").read_text()
    assert "Ensemble of 4 trials" in (copy / "report/paper-table.md").read_text()
    assert [*pretune.load_search(copy).to_dataframe().role].count("ensemble") == 1


def test_its_export_answers_alike_and_each_member_can_be_trained_again(copy, cli, ten, tmp_path):
    export = json.loads(cli("export", copy, "--onnx", "--json").stdout)
    assert (export["members"], export["repeats"], export["merged"]) == (4, False, None)
    assert export["onnx_check"]["largest_difference"] < 1e-3
    file = next(ten.rglob("*.png"))
    served = pyfunc.load_model(export["model"]).predict(
        pandas.DataFrame({"image": [base64.b64encode(file.read_bytes()).decode()]})
    )
    assert served[0]["probabilities"] == pytest.approx(
        pretune.load_prompt(copy).predict([file])[0].probabilities, abs=1e-5
    )
    names = ["config.yaml", "config-2.yaml", "config-3.yaml", "config-4.yaml"]
    for name, member in zip(names, Prompt.load(Path(export["prompt"])).members, strict=True):
        again = pretune.run_training(copy / "export" / name, out=tmp_path / name)
        torch.testing.assert_close(Prompt.load(Path(again.prompt)).tensors, member.tensors, atol=1e-4, rtol=1e-4)


def test_a_refit_trains_every_member_on_all_the_classes(copy, cli, ten):
    export = json.loads(cli("export", copy, "--refit", "--json").stdout)
    prompt = Prompt.load(Path(export["prompt"]))
    assert (len(prompt.members), len(prompt.trained_on)) == (4, 10)
    assert pretune.load_prompt(export["prompt"]).evaluate(ten).balanced_accuracy == export["balanced"]["test"]


def test_it_is_made_again_only_when_its_members_change_or_it_is_damaged(search, averaged, copy):
    before = Path(averaged.winner.prompt).read_bytes()
    assert search(copy, members=4).winner.number == 0
    (copy / "ensembles/0000/prompt.safetensors").write_bytes(b"")
    assert (
        Prompt.load(Path(search(copy, members=4).winner.prompt)).members[0].params
        == Prompt.load(Path(averaged.winner.prompt)).members[0].params
    )
    assert len(before) == (copy / "ensembles/0000/prompt.safetensors").stat().st_size

    wider = search(copy, members=5, trials=5).winner
    assert (wider.number, len(wider.members)) == (1, 5)
    shutil.rmtree(copy / "trials/0001")
    assert pretune.load_search(copy).winner.role == "trial"
    assert search(copy, members=5, trials=5).winner.number == 2
    assert search(copy, members=1, trials=5).winner.role == "trial"


def test_one_above_the_limit_on_cost_leaves_the_best_trial_as_the_winner(search, averaged):
    limit = max(trial.cost.flops for trial in averaged.trials) / 1e9 * 1.001
    result = search(members=4, max_gflops=limit)
    assert (result.finished, result.winner.role, result.ensembles) == (True, "trial", [])


def test_after_folds_its_members_are_refits_and_no_new_class_is_validated_on(search, ten, tmp_path):
    other = tiny.write_images(tmp_path / "other", tiny.TEN_CLASSES[1:9])
    winner = search(members=2, trials=3, select_on="base_folds", data=[ten, other]).winner
    assert [role for role, _ in winner.members] == ["refit", "refit"]
    assert (winner.val.new, winner.val.all, [*winner.datasets]) == (None, None, ["ten", "other"])
    assert astuple(pretune.load_prompt(winner.datasets["other"].prompt).evaluate(other).test) == astuple(
        winner.datasets["other"].test
    )


def test_a_confirmations_seeds_are_averaged_apart_since_they_have_seen_more_shots(search, tmp_path, cli, tracking_uri):
    result = search(tmp_path / "out", trials=2, shots=2, **{"confirm.top": 1, "confirm.seeds": 2})
    [ensemble], [verdict] = result.ensembles, result.verdict.ensembles
    reruns = [(run.role, run.number) for run in result.confirmations if run.params == result.winner.params]
    assert (result.winner.role, ensemble.members) == ("confirmation", reruns)
    assert (verdict.is_winner, verdict.has_more_shots) == (False, True)
    assert "It is no 2-shot figure." in cli("search", "--out", "out", "--tracking-uri", tracking_uri).stdout
    cli("report", "out")
    assert "nsemble" not in (tmp_path / "out/report/paper-table.md").read_text()
    assert not search(trials=2, confirm=True, average_seeds=False).ensembles


def test_a_later_value_overrules_the_portfolio_and_a_later_list_thins_it(search):
    def portfolio(**overrides):
        return [(each["method"], each.get("lr")) for each in load_definition(search.file, overrides).portfolio]

    assert portfolio(lr=0.5) == [("frozen", None), ("coop", 0.5), ("tcp", 0.5), ("mmrl", 0.5)]
    assert portfolio(method=["coop", "tcp"]) == [("coop", 0.02), ("tcp", 0.002)]
    assert portfolio(method="pre") == []
    with pytest.raises(InputError, match="lora_rank needs tuning: lora"):
        portfolio(portfolio=[{"method": "coop", "lora_rank": 4}])
    assert load_definition(search.file, {}, searching=False).space.fixed == {"method": "coop", "epochs": 2, "lr": 0.02}


def test_what_a_backbone_cannot_run_is_left_out_of_the_portfolio(search, clip_name):
    result = search(backbone=clip_name)  # whose image tower has one layer
    assert [trial.params["method"] for trial in result.trials] == ["frozen", "coop", "tcp", "coop"]


def test_hidden_states_are_encoded_only_once_a_trial_tunes_the_image_tower(search, monkeypatch, tmp_path):
    forms, real = set(), ImageTowers.encoded
    monkeypatch.setenv("PRETUNE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(
        ImageTowers, "encoded", lambda self, clips, own, compute: forms.update(own) or real(self, clips, own, compute)
    )
    search(tmp_path / "out", trials=3, augment="light")
    assert forms == {"features"}
    search(tmp_path / "out", trials=4, augment="light")
    assert forms == {"features", 1}


@pytest.fixture
def clock(monkeypatch):
    """Each run takes ten seconds."""
    now, report = SimpleNamespace(seconds=0), queue.SearchQueue.report

    def reporting(self, assignment, news):
        now.seconds += 10 * news.is_last
        report(self, assignment, type(news)(**vars(news) | {"seconds": 10.0 * news.is_last}))

    fake = SimpleNamespace(monotonic=lambda: now.seconds, time=count(1e9).__next__)
    for module in (queue, driver):
        monkeypatch.setattr(module, "time", fake)
    monkeypatch.setattr(queue.SearchQueue, "report", reporting)
    return now


def test_a_time_decides_the_trials_and_a_longer_one_extends_them(search, clock, tmp_path):
    result = search(tmp_path, time="75s", members=3)  # two baselines leave room for five
    assert (len(result.trials), result.finished, result.winner.role) == (5, True, "ensemble")
    assert pretune.load_search(tmp_path).finished
    clock.seconds += 1000
    assert len(search(tmp_path, time="75s", members=3).trials) == 5
    assert len(search(tmp_path, time="105s", members=3).trials) == 7


def test_a_time_that_is_over_before_the_first_trial_still_gives_a_winner(search, clock):
    result = search(time="1s", members=3)
    assert (len(result.trials), result.finished, result.winner.role) == (1, True, "trial")


def test_tuning_that_would_not_fit_the_time_is_passed_over(search, clock, monkeypatch):
    real, guesses = VariantInputs.seconds_in_tower, []
    monkeypatch.setattr(
        VariantInputs, "seconds_in_tower", lambda *given, **more: guesses.append(real(*given, **more)) or 30
    )
    assert [trial.params["method"] for trial in search(time="75s").trials] == ["frozen", "coop", "tcp", "coop", "coop"]
    assert min(guesses) > 0


def test_of_a_time_and_a_number_of_trials_the_later_holds(search, tmp_path):
    (tmp_path / "timed.yaml").write_text("extends: pre\ntime: 10m")
    assert load_definition(tmp_path / "timed.yaml", {}).settings.time == 600
    assert load_definition(tmp_path / "timed.yaml", {"trials": 3}).settings.time is None
    with pytest.raises(InputError, match="use equal_time"):
        load_definition("methods", {"time": "5m"})


def test_members_that_have_left_the_portfolio_can_still_be_confirmed_and_averaged(search, tmp_path):
    first = [{"method": "kgcoop", "init": "an image showing"}, {"method": "anchoropt"}]
    search(tmp_path, portfolio=first, trials=2)
    result = search(tmp_path, portfolio=None, trials=2, members=2, **{"confirm.top": 2, "confirm.seeds": 2})
    assert {run.state for run in result.confirmations} == {"complete"}
    assert result.winner.role == "ensemble"


def test_a_member_that_would_weigh_descriptions_is_refitted_without_any(search, cli, tmp_path):
    search(tmp_path / "out", portfolio=[{"method": "frozen"}, {"method": "anchoropt"}], trials=2, members=2)
    assert json.loads(cli("export", "out", "--refit", "--json").stdout)["members"] == 2


def test_entries_that_differ_only_in_what_is_filled_in_each_run_once(search, tmp_path):
    portfolio = [{"context_length": 16}, {"method": "coop"}, {"method": "coop"}, {"context_length": 8}]
    for trials in (1, 2, 4):
        result = search(tmp_path, portfolio=portfolio, trials=trials)
    assert [(trial.params["context_length"], trial.params["lr"] == 0.002) for trial in result.trials] == [
        (16, True),
        (4, True),
        (8, True),
        (4, False),
    ]


@pytest.mark.parametrize("given", [{"method": "pre"}, {"head": "linear"}, {"lora_rank": 4}], ids=str)
def test_best_means_the_same_when_it_is_stored_or_sent(given, tmp_path):
    definition = load_definition("best", given)
    (tmp_path / "sent.yaml").write_text(yaml.safe_dump(definition.as_document()))
    for again in (load_definition(tmp_path / "sent.yaml", {}), Request(None, {}).resolved(Stored(definition, "", []))):
        assert (again.space, again.portfolio) == (definition.space, definition.portfolio)


def test_the_first_trial_runs_though_it_would_not_fit_the_time(search, clock, monkeypatch):
    monkeypatch.setattr(VariantInputs, "seconds_in_tower", lambda *given, **more: 1000)
    result = search(time="75s", portfolio=None, tuning="lora")
    assert (len(result.trials), result.finished, result.winner.role) == (1, True, "trial")
