"""Whole searches on a real Optuna and MLflow, with a tiny model. Those on Ray share one, which declares a GPU."""

import json
import random
import re
import shutil
import signal
from collections import Counter
from functools import partial
from pathlib import Path

import pytest
import ray
import tiny
import torch
import yaml
from mlflow import MlflowClient
from watching import Spy, checksum, children, story, workers

import pretune
from pretune.config.request import load_definition
from pretune.errors import InputError
from pretune.model.prompt import Prompt
from pretune.observer import Observer
from pretune.parts.presets import PRESETS
from pretune.search import driver
from pretune.store.folder import SearchFolder
from pretune.store.run import label
from pretune.training.workers import InProcessExecutor

HERE = InProcessExecutor(gpu=False)


@pytest.fixture(scope="module")
def small(clip_name, images):
    return {"data": images, "backbone": clip_name, "epochs": 6, "views": 2, "trials": 10, "concurrency": 1}


@pytest.fixture
def search(small, tracking_uri, tmp_path):
    def search(observer=None, out=tmp_path / "out", executor=HERE, **overrides):
        definition = load_definition("pre", small | overrides)
        return driver.search(definition, out, tracking_uri, observer or Observer(), executor=executor)

    return search


@pytest.fixture
def on_ray(module_ray, search):
    return partial(search, executor=None, **{"resources.cpu": 1})  # one thread, as here


@pytest.fixture(scope="module")
def first(small, tracking_uri, tmp_path_factory):
    definition = load_definition("pre", small)
    return driver.search(definition, tmp_path_factory.mktemp("first"), tracking_uri, Observer(), executor=HERE)


def test_weak_trials_stop_at_rungs_and_the_best_is_a_complete_one(first):
    assert [trial.number for trial in first.trials] == list(range(10))
    assert {trial.state for trial in first.trials} == {"complete", "pruned"}
    assert all(trial.epochs in ((2, 3, 5) if trial.state == "pruned" else (6,)) for trial in first.trials)
    assert first.best.state == "complete"
    assert first.best.val.h == max(trial.val.h for trial in first.trials if trial.state == "complete")
    assert all(Prompt.load(Path(trial.prompt)).params == trial.params for trial in first.trials + first.baselines)


def test_baselines_are_zero_shot_and_the_preset_as_train_gives_them(first, small, tmp_path):
    assert [(each.params["method"], each.state) for each in first.baselines] == [
        ("zeroshot", "complete"),
        ("pre", "complete"),
    ]
    alone = pretune.run_training(overrides=small, out=tmp_path)
    assert (alone.params, alone.val, alone.test) == (
        first.baselines[1].params,
        first.baselines[1].val,
        first.baselines[1].test,
    )
    assert (alone.params["lr"], alone.params["encoder"], alone.epochs) == (0.002, "bilstm", 6)


def test_mlflow_holds_every_run_with_its_parameters_curves_scores_and_prompt(first, tmp_path):
    client = MlflowClient(first.tracking_uri)
    assert Counter(run.data.tags["pretune.role"] for run in children(first)) == {"trial": 10, "baseline": 2}
    for trial in first.trials + first.baselines:
        run = client.get_run(trial.run_id)
        assert (run.data.tags["pretune.state"], run.info.status != "RUNNING") == (trial.state, True)
        assert run.data.params.items() >= {name: str(value).lower() for name, value in trial.params.items()}.items()
        assert "bottleneck" in run.data.params
        for split in ("val", "test"):
            for half, accuracy in vars(getattr(trial, split)).items():
                assert run.data.metrics[f"{split}/{half}"] == accuracy
        steps = [point.step for point in client.get_metric_history(trial.run_id, "train/loss")]
        assert sorted(steps) == list(range(1, trial.epochs + 1))
        logged = client.download_artifacts(trial.run_id, "prompt.safetensors", tmp_path)
        assert Path(logged).read_bytes() == Path(trial.prompt).read_bytes()
    assert {point.step for point in client.get_metric_history(first.best.run_id, "val/h")} == {2, 3, 5, 6}

    parent, manifest = client.get_run(first.run_id), SearchFolder(Path(first.out)).manifest()
    assert (parent.info.status, parent.data.params["shots"]) == ("FINISHED", "16")
    assert parent.data.tags["pretune.data_fingerprint"] == manifest.data_fingerprint
    assert parent.data.tags["pretune.version.ray"] == ray.__version__
    assert parent.data.metrics["best/test/h"] == first.best.test.h
    resolved = yaml.safe_load(Path(client.download_artifacts(first.run_id, "search.yaml", tmp_path)).read_text())
    assert (resolved["trials"], resolved["parameters"]["shared"]) == (10, [True, False])


def test_shuffling_the_test_labels_changes_no_choice(first, search, images_copy):
    split = json.loads((images_copy / "split.json").read_text())
    labels = random.Random(0).sample([row[1:] for row in split["test"]], len(split["test"]))
    split["test"] = [[row[0], *label] for row, label in zip(split["test"], labels, strict=True)]
    (images_copy / "split.json").write_text(json.dumps(split))
    shuffled = search(data=images_copy)
    assert story(shuffled) == story(first)
    assert shuffled.best.number == first.best.number
    assert [trial.test for trial in shuffled.trials] != [trial.test for trial in first.trials]


@pytest.mark.faults
def test_an_interrupted_search_resumes_to_the_same_end_and_then_extends(first, on_ray, images_copy):
    def interrupt(run):
        if (label(run), run.epochs) == ("trial 4", 1):
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        on_ray(Spy(interrupt))
    resumed = on_ray(spy := Spy())
    # Trial 4 may have ended while the search waited for its last checkpoint.
    assert spy.started in [[f"trial {number}" for number in range(start, 10)] for start in (4, 5)]
    assert story(resumed) == story(first)

    assert on_ray(spy := Spy(), data=images_copy) == resumed
    assert spy.started == []

    extended = on_ray(spy := Spy(), trials=12)
    assert spy.started == ["trial 10", "trial 11"]
    assert (extended.trials[:10], extended.run_id) == (resumed.trials, resumed.run_id)
    assert len(children(extended)) == 12 + 2


def test_a_small_space_ends_early(search):
    result = search(encoder="mlp", lr=0.01, context_length=4, shared=True, trials=50, epochs=2)
    assert result.exhausted
    assert len(result.trials) == len({str(trial.params) for trial in result.trials}) == 4 * 2


@pytest.mark.faults
def test_a_nan_an_exception_or_a_worker_that_always_dies_fails_that_trial_alone(on_ray, in_step):
    def sabotage(record):
        if (label(record), record.state, record.epochs) == ("trial 0", "running", 1):
            for worker in workers():
                worker.kill()
        if (label(record), record.state) == ("trial 1", "running"):
            record.params["layers"] = 0

    space = {"encoder": "bilstm", "shared": True, "context_length": [2, 4, 8], "lr": [0.01, 1e30]}
    sound = [{"lr": 0.01, "context_length": length} for length in (2, 4, 8)]
    result = on_ray(Spy(sabotage), trials=12, asha=False, enqueue=sound, **space)
    assert "worker process died" in result.trials[0].error
    assert result.trials[1].error.startswith("ValueError: num_layers")
    for trial in result.trials[2:]:
        assert (trial.state == "failed") == (trial.params["lr"] == 1e30) == ("diverged" in (trial.error or ""))
    assert (len(result.trials), result.best.params["lr"]) == (12, 0.01)
    failed = [run for run in children(result) if run.info.status == "FAILED"]
    assert {run.info.run_id for run in failed} == {trial.run_id for trial in result.trials if trial.state == "failed"}


def test_a_failing_mlflow_does_not_stop_the_search_and_gets_the_runs_later(search, monkeypatch):
    def refuse(*arguments, **options):
        raise ConnectionError("refused")

    with monkeypatch.context() as patch:
        spy = Spy(lambda record: patch.setattr(MlflowClient, "set_terminated", refuse))
        assert len(search(spy, trials=2).trials) == 2
    assert any("failed (refused)" in note for note in spy.notes)
    assert [run.info.status != "RUNNING" for run in children(search(trials=2))] == [True] * 4


def test_a_mended_image_and_a_deleted_trial_let_the_search_go_on(search, images_copy):
    image = images_copy / "images/0/0.png"
    whole = image.read_bytes()
    image.write_bytes(whole[:300])
    with pytest.raises(InputError, match="Restore them"):
        search(data=images_copy, trials=2)
    image.write_bytes(whole)
    before = search(data=images_copy, trials=2)
    shutil.rmtree(Path(before.trials[0].prompt).parent)
    after = search(data=images_copy, trials=2)
    assert after.trials[1] == before.trials[1]
    assert MlflowClient(after.tracking_uri).get_run(after.trials[0].run_id).data.params["lr"] == str(
        after.trials[0].params["lr"]
    )
    assert after.trials[0].run_id != before.trials[0].run_id


def test_no_trial_starts_after_the_time_limit(search):
    assert search(time_limit="0.001s").trials == []


def test_a_folder_refuses_another_search_and_a_second_driver(first, search, images_copy, tmp_path):
    out = shutil.copytree(first.out, tmp_path / "out")
    with pytest.raises(InputError, match="seed: was 1, is now 2"):
        search(seed=2, epochs=7)
    tiny.write_picture(images_copy / "images/0/1.png")
    with pytest.raises(InputError, match="data: the content of"):
        search(data=images_copy)
    with pytest.raises(InputError, match="backbone: the content of"):
        search(backbone=tiny.write_open_clip(tmp_path / "other", seed=1))
    with SearchFolder(out).locked(), pytest.raises(InputError, match="Another pretune is using"):
        search()
    with pytest.raises(InputError, match="holds a search"):
        pretune.run_training(out=out)
    assert SearchFolder(out).runs() == SearchFolder(Path(first.out)).runs()


def test_a_context_too_long_for_the_backbone_is_refused_before_anything_is_written(search, tmp_path):
    with pytest.raises(InputError, match="a context of 40 tokens"):
        search(context_length={"low": 4, "high": 40})
    assert not (tmp_path / "out").exists()


def test_a_portable_tokenizer_can_word_every_method_phrase_and_position_on_siglip(without_onednn, search, siglip_name):
    wording = {"init": ["random", "a lazy dog"], "class_position": ["end", "middle"], "template": ["{}", "the {}"]}
    result = search(backbone=siglip_name, method=["zeroshot", "coop", "kgcoop"], context_length=[2, 9], **wording)
    assert [each.params["method"] for each in result.baselines] == ["zeroshot", "coop", "kgcoop"]
    assert [each.error for each in result.trials + result.baselines] == [None] * 13


def test_the_classifier_space_ranks_fourteen_uneven_classes_by_balanced_accuracy(
    rough_probe, clip_name, tracking_uri, tmp_path
):
    sizes = {f"kind {letter}": size for letter, size in zip("abcdefghijklmn", [8, 300, *[9, 14, 40] * 4], strict=True)}
    data = tiny.write_folders(tmp_path / "photos", sizes)
    definition = load_definition(
        "classifier", {"data": data, "backbone": clip_name, "trials": 4, "epochs": 6, "views": 1, "confirm": False}
    )
    result = driver.search(definition, tmp_path / "out", tracking_uri, spy := Spy(), executor=HERE)
    best, complete = result.best, [trial for trial in result.trials if trial.state == "complete"]
    assert best.balanced.val == max(trial.balanced.val for trial in complete)
    assert (best.val.new, best.val.h, best.test.new, best.test.h) == (None,) * 4
    assert not any("classes are trained on" in note or "fewer than" in note for note in spy.notes)

    run = MlflowClient(tracking_uri).get_run(best.run_id).data
    assert (run.metrics["val/balanced"], run.metrics["test/balanced"]) == (best.balanced.val, best.balanced.test)
    assert (run.tags["pretune.published_split"], run.tags["pretune.published_backbone"]) == ("false", "false")

    prompt = pretune.load_prompt(tmp_path / "out")
    again = prompt.evaluate(data)
    assert prompt.classes == list(sizes)
    assert (again.test, again.balanced_accuracy) == (best.test, best.balanced.test)
    assert again.accuracy == best.test.base
    assert any(run.val.base != run.balanced.val for run in result.baselines + result.trials)


def test_workers_are_kept_share_the_gpu_run_every_method_on_shared_pixels_and_log_its_cost(on_ray, deep_siglip):
    pids, gpu_in_use = set(), []

    def watch(record):
        if record.state != "running":
            pids.update(worker.pid for worker in workers() if worker.pid not in earlier)
        gpu_in_use.append(1 - ray.available_resources().get("GPU", 0))

    earlier = {worker.pid for worker in workers()}
    names = [name for name in PRESETS if name != "frozen_prompt"]  # which needs some part to train
    methods = {"method": names, "fusion": ["none", "cross_attention"], "depth": 2, "epochs": 2, "shots": 2}
    methods |= {"tcp_layer": 2, "context_length": 4, "tuning_from": 2, "steps_per_shot": 2, "prototype_steps": 2}
    result = on_ray(
        Spy(watch),
        backbone=deep_siglip.identity.name,
        trials=4,
        concurrency=2,
        **methods,
        **{"resources.gpu": 0.25, "resources.cpu": 0.5},
    )
    assert 1 <= len(pids) <= 2
    assert max(gpu_in_use) == pytest.approx(0.5)
    assert [each.params["method"] for each in result.baselines] == names
    assert [each.error for each in result.trials + result.baselines] == [None] * (4 + len(names))
    client = MlflowClient(result.tracking_uri)
    for run in result.trials + result.baselines:
        metrics = client.get_run(run.run_id).data.metrics
        assert (metrics["flops_per_image"], metrics["milliseconds_per_image"]) == (
            run.cost.flops,
            run.cost.milliseconds,
        )
        assert min(run.cost.flops, run.cost.milliseconds) > 0


def test_trials_that_share_passes_are_the_same_on_ray_and_here_and_a_card_that_fails_is_named(on_ray, search):
    given = {"trials": 8, "concurrency": 4, "sampler": "random", "encoder": "mlp"}
    running, most = set(), []

    def watch(record):
        (running.add if record.state == "running" else running.discard)(label(record))
        most.append((len(running), ray.available_resources().get("GPU", 0)))

    there, here = (
        on_ray(spy := Spy(watch), **given | {"resources.cpu": ray.cluster_resources()["CPU"]}),
        search(**given),
    )
    assert max(most) == (4, 1), "four trials on one worker, and none on the card that Ray was only told of"
    assert sum("The GPU cannot be used" in note for note in spy.notes) == 1
    assert [(run.params, run.state, run.epochs) for run in there.trials] == [
        (run.params, run.state, run.epochs) for run in here.trials
    ]
    assert len(children(there)) == len(there.trials + there.baselines)


def test_the_documented_loss_and_a_programs_own_parts_give_one_search_on_ray_and_here(
    module_ray, small, tracking_uri, tmp_path
):
    class Constant(pretune.Part):
        name = "my_constant"
        my_constant = pretune.Parameter(0)

        def loss(self, output, batch):
            return self.my_constant

    page = (Path(__file__).parents[2] / "docs/plugins.md").read_text()
    plugin, space, out = tmp_path / "my_loss.py", tmp_path / "space.yaml", tmp_path / "out"
    source, text = (re.search(f"(?s)```{language}\n(.*?)```", page)[1] for language in ("python", "yaml"))
    plugin.write_text(source)
    space.write_text(text)
    parts = [Constant, pretune.register_encoder("my_linear", lambda width: torch.nn.Linear(width, width))]
    given = small | {"trials": 6, "encoder": "my_linear", "my_constant": 100, "context_length": 4, "shared": True}
    definition = load_definition(space, given | {"resources.cpu": torch.get_num_threads()}, parts=parts)
    plugin.unlink()
    result = driver.search(definition, out, tracking_uri, Observer())

    assert [(run.error, run.trainable_parameters) for run in result.trials] == [(None, 37 * 32)] * 6
    assert all(record.curve[0].loss > 100 for record in SearchFolder(out).runs() if record.role == "trial")
    assert {(run.params["my_spread"], "my_weight" in run.params) for run in result.trials} == {
        (True, True),
        (False, False),
    }
    assert result.baselines[1].params["my_spread"] is False
    assert pretune.load_prompt(out).evaluate(small["data"]).test == result.best.test

    here = driver.search(definition, tmp_path / "here", tracking_uri, Observer(), executor=HERE)
    assert {run.state for run in result.trials} == {"complete", "pruned"}
    assert (story(here), here.verdict) == (story(result), result.verdict)
    assert [checksum(run.prompt) for run in here.trials] == [checksum(run.prompt) for run in result.trials]

    plugin.write_text(source)
    assert pretune.run_search(space, overrides=given, out=out, tracking_uri=tracking_uri, parts=parts) == result
    plugin.write_text(source + "CHANGED = True")
    assert load_definition(space, given, parts=parts).default_folder() == definition.default_folder()
    assert driver.foresee(load_definition(space, given, parts=parts), out, Observer()).changed == ["my_loss.py"]


def test_a_trial_that_works_on_each_image_is_scored_once_when_it_is_pruned(without_onednn, search, small):
    result = search(fusion="add", trials=6)
    pruned = [trial for trial in result.trials if trial.state == "pruned"]
    assert pruned
    assert result.best.epochs == 6
    runs = {each.number: each for each in SearchFolder(Path(result.out)).runs() if each.role == "trial"}
    for trial in pruned:
        assert [point.epoch for point in runs[trial.number].curve] in ([1, 2], [1, 2, 3], [1, 2, 3, 4, 5])
    assert pretune.load_prompt(pruned[0].prompt).evaluate(small["data"]).test == pruned[0].test


def test_an_interrupted_trial_from_before_a_parameter_existed_resumes(search):
    before = search(method="kgcoop", encoder="mlp", trials=1)
    file = Path(before.trials[0].prompt).with_name("record.json")
    run = json.loads(file.read_text())
    older = {name: value for name, value in run["params"].items() if name not in ("ensemble", "fusion", "depth")}
    file.write_text(json.dumps(run | {"params": older, "state": "running", "results": {}}))
    assert story(search(method="kgcoop", encoder="mlp", trials=1)) == story(before)
