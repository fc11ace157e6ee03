"""Confirmation, folds, grids and the probe, in whole searches on a real Optuna and MLflow."""

import json
import shutil
import signal
from collections import Counter
from dataclasses import asdict, replace
from pathlib import Path
from statistics import fmean, stdev
from types import SimpleNamespace

import pytest
import tiny
from mlflow import MlflowClient
from watching import Spy, checksum, children, story

import pretune
from pretune.backbone.compute import best_compute
from pretune.backbone.names import Precisions
from pretune.config.request import load_definition
from pretune.decision.search import Search
from pretune.errors import InputError
from pretune.features.texts import template_features
from pretune.inference.locating import winning_prompt
from pretune.model.prompt import Prompt
from pretune.parts.core.arguments import Towers
from pretune.search import driver, preparation
from pretune.search.preparation import Inputs
from pretune.search.workshop import Workshop
from pretune.store.folder import SearchFolder
from pretune.store.run import label
from pretune.training.workers import InProcessExecutor

CONFIRM = {"confirm.top": 2, "confirm.seeds": 3, "shots": 4, "trials": 4, "asha": False}


@pytest.fixture(scope="module")
def small(clip_name, ten):
    return {"data": ten, "backbone": clip_name, "epochs": 4, "views": 2, "concurrency": 1}


@pytest.fixture(scope="module")
def search(small, tracking_uri, tmp_path_factory):
    def search(spy=None, out=None, space="pre", **overrides):
        definition = load_definition(space, small | overrides)
        return driver.search(
            definition,
            out or tmp_path_factory.mktemp("out"),
            tracking_uri,
            spy or Spy(),
            executor=InProcessExecutor(gpu=False),
        )

    return search


@pytest.fixture(scope="module")
def confirmed(search):
    return search(**CONFIRM)


def test_the_leaders_and_the_defaults_run_again_on_the_same_fresh_seeds_and_draws(confirmed, small, tmp_path):
    leaders = sorted(confirmed.trials, key=lambda trial: -trial.val.h)[:2]
    assert {(run.source, run.seed) for run in confirmed.confirmations} == {
        (source, seed) for source in (None, *(each.number for each in leaders)) for seed in (1001, 2001, 3001)
    }
    assert len({*Search.open(Path(confirmed.out)).manifest.draws.values()}) == 4

    run = next(each for each in confirmed.confirmations if each.source is None)
    alone = pretune.run_training(overrides=small | {"shots": 4, "seed": run.seed}, out=tmp_path)
    assert (alone.params, alone.val, alone.test) == (run.params, run.val, run.test)
    roles = Counter(each.data.tags["pretune.role"] for each in children(confirmed))
    assert confirmed.verdict.redrawn == ["train"]  # a class has fewer validation images than val_shots
    assert roles == {"baseline": 2, "trial": 4, "confirmation": 9, "ensemble": 1}


def test_the_configuration_and_the_prompt_are_chosen_on_validation_and_compared_on_test(confirmed, small):
    verdict, groups = confirmed.verdict, {}
    for run in confirmed.confirmations:
        groups.setdefault(run.source, []).append(run)
    best = groups[verdict.best.trial]
    assert verdict.confirmed
    assert fmean(run.val.h for run in best) == max(fmean(run.val.h for run in each) for each in groups.values())
    assert confirmed.winner in best
    assert confirmed.winner.val.h == max(run.val.h for run in best)
    tested = [run.test.h for run in best]
    assert asdict(verdict.best.test.h) == pytest.approx({"mean": fmean(tested), "sd": stdev(tested)}, abs=0.01)

    zero_shot = next(each for each in verdict.comparisons if each.kind == "zeroshot")
    assert zero_shot.difference == pytest.approx(fmean(tested) - confirmed.baselines[0].test.h, abs=0.01)
    assert zero_shot.low < zero_shot.difference < zero_shot.high
    assert pretune.load_prompt(confirmed.out).evaluate(small["data"]).test == confirmed.winner.test
    parent = MlflowClient(confirmed.tracking_uri).get_run(confirmed.run_id).data
    assert parent.metrics["winner/test/h"] == confirmed.winner.test.h
    assert parent.tags["pretune.winner"] == confirmed.winner.run_id


def test_leaving_confirm_out_of_a_later_start_keeps_the_winner(confirmed, search, tmp_path):
    out = shutil.copytree(confirmed.out, tmp_path / "again")
    again = search(spy := Spy(), out, **{key: value for key, value in CONFIRM.items() if "confirm" not in key})
    assert (spy.started, again.verdict) == ([], confirmed.verdict)
    assert checksum(winning_prompt(Search.open(out))) == checksum(confirmed.winner.prompt)


@pytest.mark.faults
def test_confirmation_can_be_added_later_and_resumes_where_it_was_interrupted(confirmed, search, tmp_path):
    def interrupt(run):
        if (run.role, run.number, run.epochs) == ("confirmation", 4, 1):
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        search(Spy(interrupt), tmp_path, **CONFIRM)
    assert not Search.open(tmp_path).verdict.confirmed
    resumed = search(spy := Spy(), tmp_path, **CONFIRM)
    reruns = [label(each) for each in Search.open(tmp_path).runs if each.role == "confirmation"]
    assert spy.started == [*reruns[4:], "ensemble of 3 seeds"]
    assert resumed.verdict == confirmed.verdict

    more = search(spy := Spy(), tmp_path, **CONFIRM | {"confirm.seeds": 4})
    assert [name.rpartition(", ")[2] for name in spy.started] == [*["seed 4001"] * 3, "ensemble of 4 seeds"]
    assert (more.verdict.best.runs, len(children(more))) == (4, 2 + 4 + 12 + 2)


def test_on_base_folds_no_image_or_name_of_a_new_class_reaches_any_choice(without_onednn, search, ten, tmp_path):
    other = shutil.copytree(ten, tmp_path / "other")
    split = json.loads((other / "split.json").read_text())
    for row in (row for rows in split.values() for row in rows if row[1] >= 5):
        row[2] = f"thing number {row[1]}"
        tiny.write_picture(other / "images" / row[0], row[1])
    (other / "split.json").write_text(json.dumps(split))
    settings = {"select_on": "base_folds", "trials": 4, "confirm.top": 1, "confirm.seeds": 2}
    one, two = search(**settings), search(data=other, **settings)

    assert story(one) == story(two)
    assert [run.val for run in one.confirmations] == [run.val for run in two.confirmations]
    assert (one.winner.role, one.winner.number) == (two.winner.role, two.winner.number)
    assert one.winner.test.base == two.winner.test.base
    assert [run.test.new for run in one.confirmations] != [run.test.new for run in two.confirmations]

    [refit] = one.refits
    assert {trial.test.h for trial in one.trials} == {None}
    assert (refit.source, refit.params) == (one.best.number, one.best.params)
    assert (one.best.test, one.best.prompt) == (refit.test, refit.prompt)
    prompt = Prompt.load(Path(refit.prompt))
    assert (len(prompt.classes["base"]), prompt.select_on, one.select_on) == (5, "base_folds", "base_folds")
    assert {run.data.tags["pretune.select_on"] for run in children(one)} == {"base_folds"}


def test_a_grid_runs_every_cell_on_every_data_set_and_averages_h_both_ways(search, small, ten, images, tmp_path):
    space = tmp_path / "grid.yaml"
    space.write_text(
        "protocol: paper\nsampler: grid\nselect_on: none\nseeds: [1, 2]\nshots: [2, 8]\n"
        "parameters: {encoder: [none, bilstm], lr: 0.05}"
    )
    result = search(space=space, data=[ten, images])
    assert Counter((run.params["encoder"], run.shots, run.seed, run.state) for run in result.trials) == {
        (encoder, shots, seed, "complete"): 1 for encoder in ("none", "bilstm") for shots in (2, 8) for seed in (1, 2)
    }
    assert (result.best, result.winner, result.verdict) == (None,) * 3
    assert result.provenance.departures == ["views=2"]

    cell = next(each for each in result.table if (each.params.get("encoder"), each.shots) == ("bilstm", 2))
    runs = [run for run in result.trials if (run.params, run.shots) == (cell.params, 2)]
    halves = [
        [fmean(vars(run.datasets[name].test)[half] for run in runs) for half in ("base", "new")]
        for name in cell.datasets
    ]
    base, new = map(fmean, zip(*halves, strict=True))
    assert cell.test.h_of_means == pytest.approx(2 * base * new / (base + new), abs=0.02)
    assert cell.mean_of_hs == pytest.approx(fmean(2 * b * n / (b + n) for b, n in halves), abs=0.02)
    assert runs[0].val.h == pytest.approx(fmean(part.val.h for part in runs[0].datasets.values()), abs=0.01)

    part = runs[1].datasets["ten"]
    given = {"protocol": "paper", "shots": 2, "seed": runs[1].seed, "encoder": "bilstm", "lr": 0.05}
    alone = pretune.run_training(overrides=small | given, out=tmp_path / "alone")
    assert (alone.val, alone.test) == (part.val, part.test)
    client = MlflowClient(result.tracking_uri)
    assert client.get_run(part.run_id).data.metrics["test/h"] == part.test.h
    assert (
        Path(client.download_artifacts(part.run_id, "prompt.safetensors", tmp_path)).read_bytes()
        == Path(part.prompt).read_bytes()
    )
    assert Counter(run.data.tags["pretune.role"] for run in children(result)) == {
        "trial": 8,
        "baseline": 1,
        "dataset": 18,
    }
    with pytest.raises(InputError, match="has no winner"):
        pretune.load_prompt(result.out)


def test_on_all_classes_a_linear_probe_meets_the_winner_on_each_seed(rough_probe, search):
    result = search(base_classes="all", trials=1, **{"confirm.top": 1, "confirm.seeds": 2})
    assert [probe.seed for probe in result.probes] == [1, 1001, 2001]
    [against] = [each for each in result.verdict.comparisons if each.kind == "probe"]
    probe = fmean(each.balanced.test for each in result.probes[1:])
    assert against.difference == pytest.approx(result.verdict.best.test.balanced.mean - probe, abs=0.02)
    # Colours are easy for a probe, and a random text tower knows nothing of their names.
    assert against.low < against.difference < -30


def test_zero_shot_alone_meets_the_probe_and_draws_of_every_image_are_not_called_fresh(rough_probe, search):
    # Fourteen shots are all that a class has, though each seed draws them in another order.
    result = search(space="classifier", method="zeroshot", shots=14, **{"confirm.seeds": 2})
    assert {(run.state, run.views) for run in result.probes} == {("complete", 1)}
    assert (result.verdict.confirmed, result.verdict.redrawn) == (True, [])
    assert result.probes[0].balanced.test > result.winner.balanced.test


def test_a_search_goes_on_in_the_precision_that_it_began_in_and_every_run_names_it(search, tmp_path, monkeypatch):
    with monkeypatch.context() as gpu:  # whose own choice is mixed precision
        gpu.setattr(
            preparation, "best_compute", lambda given, *_: best_compute(Precisions(given.text or "bfloat16"), gpu=False)
        )
        search(out=tmp_path, trials=1, epochs=2)
    result = search(spy := Spy(), tmp_path, trials=2, epochs=2)
    assert spy.started == ["trial 1"]
    assert any("has runs in bfloat16" in note for note in spy.notes)
    runs = [*result.baselines, *result.trials]
    assert {(run.provenance.device, run.provenance.precision) for run in runs} == {("cpu", "bfloat16")}
    tags = [run.data.tags for run in children(result)]
    assert {(each["pretune.device"], each["pretune.precision"]) for each in tags} == {("cpu", "bfloat16")}


def test_a_cluster_encodes_in_the_precision_that_the_search_began_in(small, tmp_path):
    inputs, asked = Inputs(load_definition(None, small), Spy()), []
    cluster = SimpleNamespace(extractors=lambda tower, settings: asked.append(settings.precision) or 1 / 0)
    workshop, manifest = Workshop(inputs, Spy(), cluster, cluster), inputs.manifest()
    manifest = replace(manifest, provenance=replace(manifest.provenance, precision="bfloat16"))
    workshop.in_one_precision(Search(SearchFolder(tmp_path), manifest, []))
    with pytest.raises(ZeroDivisionError):
        workshop.encode(inputs.definition.settings.draws)
    assert asked == ["bfloat16"]


def test_a_folder_of_format_1_is_extended_and_confirmed_under_its_own_definition(
    in_process, without_onednn, clip, clip_name, tracking_uri, tmp_path
):
    out = shutil.copytree(Path(__file__).parents[1] / "stored/search-v1", tmp_path / "old")
    manifest = json.loads((out / "search.json").read_text())
    # Random weights may differ between processors.
    (out / "search.json").write_text(json.dumps(manifest | {"backbone_fingerprint": clip.identity.fingerprint}))
    before = {file: file.read_bytes() for file in out.glob("*/*/*")}
    given = {"backbone": clip_name, "epochs": 6, "test_shots": 10, "trials": 7, "confirm": {"top": 1, "seeds": 2}}
    with pytest.warns(UserWarning, match="begun by an earlier release"):
        result = pretune.run_search("pre", overrides=given, out=out, tracking_uri=tracking_uri)
    assert {file: file.read_bytes() for file in before} == before
    assert (len(result.trials), result.verdict.confirmed) == (7, True)
    assert [run.provenance.precision for run in result.trials] == [None] * 6 + ["float32"]
    assert result.provenance.precision is None
    prompt = Prompt.load(Path(result.winner.prompt))
    assert (prompt.clean_text, prompt.pixels.pixel_range) == (False, "each")


def test_the_best_space_decides_alike_whatever_the_new_classes_are_called(search, tracking_uri, cli):
    given = {"space": "best", "tcp_layer": 2, "depth": 2, "trials": 9, "shots": 4}
    result, renamed = search(**given), search(**given, class_names={"owl": "a b c", "forest": "harbour"})
    runs, others = ([*each.trials, each.winner] for each in (result, renamed))
    assert [(run.params, run.chosen, run.objective) for run in runs] == [
        (run.params, run.chosen, run.objective) for run in others
    ]
    assert [run.test.new for run in runs] != [run.test.new for run in others]
    assert (len(result.winner.members), result.winner.members) == (9, renamed.winner.members)
    assert [run.params["method"] for run in result.trials] == [
        *(each["method"] for each in load_definition("best", {}).portfolio),
        "tcp",
    ]
    assert {(run.val.new, run.val.all) for run in runs} == {(None, None)}

    metrics = MlflowClient(tracking_uri).get_run(result.best.run_id).data.metrics
    assert (metrics["test/all"], "val/new" in metrics) == (result.best.test.all, False)
    cli("report", result.out)
    assert f"{result.best.test.all:.1f}" in (Path(result.out) / "report/report.html").read_text()


def test_base_drift_takes_a_point_for_each_hundredth_of_cosine_and_sees_no_new_class(search, clip, tracking_uri, cli):
    result = search(protocol="paper", trials=2, members=2, asha=False)
    assert (result.select_on, result.verdict.val_metric, result.best.val.new) == ("base_drift", "penalised", None)
    prompt = Prompt.load(Path(result.best.prompt))
    learned = prompt.scorer(prompt.trained_on, Towers(clip.text, None)).shared_text
    drift = (
        1 - (learned * template_features(["a photo of a {}."], prompt.trained_on, clip.text)).sum(dim=1).mean().item()
    )
    assert drift > 0.001
    assert result.best.objective == pytest.approx(result.best.val.base - 100 * drift, abs=0.011)
    assert result.baselines[0].objective == pytest.approx(result.baselines[0].val.base, abs=0.011)
    assert result.winner.objective < result.winner.val.base
    logged = MlflowClient(tracking_uri).get_run(result.best.run_id).data.metrics["val/penalised"]
    assert logged == pytest.approx(result.best.objective, abs=0.011)
    cli("report", result.out)
    assert "Val penalised" in (Path(result.out) / "report/report.html").read_text()
    tuned = search(
        protocol="paper",
        trials=1,
        tuning="lora",
        tuning_towers="image",
        method="frozen_prompt",
        lr=0.5,
        optimizer="adam",
    ).best
    assert tuned.objective < tuned.val.base - 0.1
    assert load_definition("paper", {"objective": "new"}).settings.select_on == "base_folds"
