"""The classifier recipe: its splits, its honesty, its calibration, its rounds and its report."""

import csv
import io
import json
import shutil
from collections import Counter
from dataclasses import replace
from pathlib import Path
from statistics import NormalDist

import numpy as np
import pytest
import tiny
import torch
from mlflow import MlflowClient
from PIL import Image
from sklearn import metrics
from test_report import AWKWARD, Page
from watching import Spy

import pretune
from pretune.config.request import load_definition
from pretune.decision.quality import Estimate, Quality, calibration_error
from pretune.decision.search import Search
from pretune.decision.wording import classifier_headline
from pretune.errors import InputError
from pretune.model.prompt import Prompt
from pretune.report.page.classifier import outlook
from pretune.results import CurvePoint
from pretune.search import driver
from pretune.training.cross_validation import calibration_of, fit_temperature
from pretune.training.workers import InProcessExecutor

SIZES = {"cat": 30, "dog": 30, "owl": 20, "red_fox": 12}
QUICK = {"epochs": 4, "total_steps": 8, "end_early": False}

pytestmark = [pytest.mark.filterwarnings("ignore::UserWarning"), pytest.mark.usefixtures("without_onednn")]


@pytest.fixture(scope="module")
def search(clip_name, tracking_uri):
    def search(data, out, spy=None, **overrides):
        definition = load_definition(
            "classifier", {"data": data, "backbone": clip_name, "trials": 1, **QUICK, **overrides}
        )
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("pretune.features.logistic._MOST_STEPS", 5)
            return driver.search(definition, out, tracking_uri, spy or Spy(), executor=InProcessExecutor(gpu=False))

    return search


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """Two cats lie among the dogs."""
    folder = tiny.write_folders(tmp_path_factory.mktemp("photos"), SIZES)
    for name in ("stray 1.png", "stray 2.png"):
        tiny.write_picture(folder / "dog" / name, 0)
    return folder


@pytest.fixture(scope="module")
def done(search, photos, tmp_path_factory):
    return search(photos, tmp_path_factory.mktemp("out"), trials=6)


def test_a_fifth_is_tested_whatever_the_names_and_a_copy_joins_its_original(tmp_path, look):
    for at in range(200):
        shutil.copy(
            file := tiny.write_picture(tmp_path / f"{'ab'[at % 2]}/{at}/4.png", seed=at), file.with_stem("copy")
        )
    selection = look(tmp_path, select_on="cross_validation", shots="all").selection
    assert (len(selection.test), selection.copies) == (pytest.approx(80, abs=25), [])


def test_no_score_comes_from_a_model_that_saw_the_image(search, tmp_path):
    """On noise, where a head that fits its shots perfectly can know nothing else. Some images are there twice."""
    for at in range(120):
        file = tiny.write_picture(tmp_path / "noise" / "ab"[at % 2] / f"{at}.png")
        shutil.copy(file, file.with_stem(f"copy of {at}"))
    result = search(tmp_path / "noise", tmp_path / "out", kernel_ridge=0.01, kernel_sharpness=4)
    assert result.classifier.cross_validated.balanced < 68
    assert result.classifier.test.balanced < 68
    prompt = pretune.load_prompt(tmp_path / "out")
    assert prompt.evaluate(tmp_path / "noise", all_images=True).balanced_accuracy > 95
    unseen = [tiny.write_picture(tmp_path / f"new {at}.png") for at in range(20)]
    assert np.mean([each.confidence for each in prompt.predict(unseen)]) < 0.7


def test_no_test_image_has_a_say_in_a_choice(search, photos, tmp_path):
    shutil.copytree(photos, tmp_path / "data/train")
    tiny.write_folders(tmp_path / "data/test", dict.fromkeys(SIZES, 3), prefix="first")
    done = search(tmp_path / "data", tmp_path / "done", trials=6)
    tiny.write_folders(tmp_path / "data/test", dict.fromkeys(reversed(SIZES), 3), prefix="first")
    other = search(tmp_path / "data", tmp_path / "out", trials=6)
    assert [(run.val, run.chosen) for run in other.trials] == [(run.val, run.chosen) for run in done.trials]
    assert other.winner.number == done.winner.number
    assert other.winner.test != done.winner.test


def test_the_model_has_every_image_and_evaluate_is_not_flattered_by_those(done, photos, tmp_path, cli):
    count, quality = sum(SIZES.values()) + 2, done.classifier
    assert quality.fitted_images == count == quality.test.images + quality.cross_validated.images
    assert (quality.test.balanced, quality.cross_validated.balanced) == (
        done.winner.balanced.test,
        done.winner.objective,
    )
    with pytest.raises(pretune.InputError, match=f"fitted on all {quality.test.images} of these test images"):
        pretune.load_prompt(done.winner.prompt).evaluate(photos)
    own = json.loads(cli("evaluate", done.out, "--data", photos, "--json").stdout)
    assert (own["fitted_images"], own["balanced_accuracy"]) == (0, quality.test.balanced)
    assert "flatter" in cli("evaluate", done.out, "--data", photos, "--all-images").stdout

    mixed = tiny.write_folders(tmp_path / "mixed", dict.fromkeys(SIZES, 2), prefix="new")
    assert pretune.load_prompt(done.out).evaluate(mixed, all_images=True).fitted_images == 0
    Image.open(photos / "cat/0.png").save(mixed / "cat/the same in another format.bmp")
    printed = cli("evaluate", done.out, "--data", mixed, "--all-images", "--json")
    assert json.loads(printed.stdout)["fitted_images"] == 1
    assert "On the other 8" in printed.stderr

    tiny.write_folders(tmp_path / "split/train", dict.fromkeys(SIZES, 3), prefix="other")
    mixed.rename(tmp_path / "split/test")
    scored = json.loads(cli("evaluate", done.winner.prompt, "--data", tmp_path / "split", "--json").stdout)
    assert (scored["fitted_images"], sum(each["images"] for each in scored["classes"])) == (0, 8)


def test_a_test_split_of_the_users_own_is_never_fitted_on(search, images, tmp_path):
    result = search(images, tmp_path)
    assert result.classifier.fitted_images == 6 * (8 + 6)
    again = pretune.load_prompt(tmp_path).evaluate(images)
    assert (again.fitted_images, again.test) == (0, result.winner.test)


def test_heads_run_first_without_the_executor_and_a_stop_leaves_a_classifier(clip_name, photos, tracking_uri, tmp_path):
    class Stop:
        def run(self, queue, workload):
            raise KeyboardInterrupt

    definition = load_definition("classifier", {"data": photos, "backbone": clip_name, "trials": 6, "end_early": False})
    with pytest.raises(KeyboardInterrupt):
        driver.search(definition, tmp_path, tracking_uri, spy := Spy(), executor=Stop())
    assert spy.started[:2] == ["zero-shot", "trial 0"]
    trials = [each for each in Search.open(tmp_path).runs if each.role == "trial"]
    assert [(each.state, each.params["head"]) for each in trials[2:]] == [
        ("complete", head) for head in ("kernel", "gda", "linear")
    ]
    [answer] = pretune.load_prompt(tmp_path).predict([photos / "owl/0.png"])
    assert (answer.label, answer.unknown) == ("owl", False)


def test_every_run_is_in_mlflow_once_and_a_prompt_takes_the_same_steps_on_any_data(done, tracking_uri):
    client = MlflowClient(tracking_uri)
    experiment = client.get_run(done.run_id).info.experiment_id
    runs = client.search_runs([experiment], f"tags.`mlflow.parentRunId` = '{done.run_id}'")
    assert Counter(run.data.tags["pretune.role"] for run in runs) == {"trial": 6, "baseline": 1, "probe": 1}
    assert (done.trials[5].params["method"], done.trials[5].state, done.trials[5].epochs) == ("pre", "complete", 4)


@pytest.mark.parametrize("shots", [3, 500])
def test_total_steps_do_not_follow_the_shots(make_trainer, shots):
    [schedule] = [part for part in make_trainer(total_steps=90).parts if part.name == "schedule"]
    assert schedule.schedule(torch.arange(shots) % 3, shots).steps * schedule.epochs == 90


@pytest.mark.parametrize(("mended", "winner"), [(1, 0), (12, 1)])
def test_a_later_trial_wins_only_by_more_than_noise(done, tmp_path, mended, winner):
    search = Search.open(shutil.copytree(done.out, tmp_path / "out"))
    [(name, listing)], trials = search.listings.items(), [run for run in search.runs if run.role == "trial"][:2]
    for run, mistakes in zip(trials, (12, 12 - mended), strict=True):
        predicted = np.array([*listing.pool_labels, *listing.labels])
        predicted[:mistakes] += 1
        held_out = replace(search.folder.held_out(run, name), predicted=predicted)
        np.savez(
            search.folder.folder_of(run) / "held-out.npz",
            **{key: each for key, each in vars(held_out).items() if each is not None},
        )
        run.results = {name: replace(run.result, objective=100 - mistakes)}
    search = replace(search, runs=trials)
    assert (search.best.number, search.winner.number, search.verdict.best.trial) == (1, winner, winner)


def test_train_makes_the_same_classifier_from_an_exports_configuration(done, cli, tmp_path):
    exported = json.loads(cli("export", done.out, "--out", tmp_path / "export", "--json").stdout)
    assert exported["notes"] == []
    again = Prompt.load(Path(pretune.run_training(exported["config"], out=tmp_path / "again").prompt))
    torch.testing.assert_close(again.calibration.tensors(), Prompt.load(Path(exported["prompt"])).calibration.tensors())


@pytest.mark.parametrize("sizes", [{"a": 1, "b": 2}, {"a": 2, "b": 2, "c": 1}, {"a": 1, "b": 25}])
def test_a_handful_of_images_is_enough(search, tmp_path, sizes):
    data = tiny.write_folders(tmp_path / "few", sizes)
    result = search(data, tmp_path / "out")
    assert result.classifier.fitted_images == sum(sizes.values())
    assert pretune.load_prompt(tmp_path / "out").predict([data / "a/0.png"])[0].label == "a"
    assert "confusion-matrix" in Page(tmp_path / "out").text


def test_it_goes_with_views_confirmation_and_several_data_sets(search, photos, folders, tmp_path):
    given = {"augment": "light", "views": 2, "confirm.seeds": 2, "confirm.top": 1, "shots": 8, "method": "frozen"}
    result = search([photos, folders], tmp_path, **given)
    assert (result.verdict.confirmed, result.winner.views, result.classifier) == (True, 2, None)
    assert {data for data, _ in Page(tmp_path).table("classes", "Data", "Class")} == {photos.name, "folders"}


def test_overrides_that_suited_the_first_recipe_still_mean_what_they_did():
    assert load_definition("classifier", {"sampler": "grid", "lr": 0.01}).settings.trials > 1
    assert "total_steps" not in load_definition("classifier", {"epochs": 5}).space.fixed
    given = {"encoder": "mlp", "regularizer": "none", "lr": 0.1}
    assert (
        load_definition("classifier", given, searching=False).space.fixed.items() >= (given | {"method": "pre"}).items()
    )
    assert load_definition("classifier", {}, searching=False).space.fixed["method"] == "frozen"


def test_the_headline_says_when_its_test_images_lack_classes():
    tested, validated = Estimate(100, 80, 100, 12, 3, 12), Estimate(60, 40, 75, 50, 5, 50)
    headline = classifier_headline("trial 0", Quality(tested, validated, 0, 5, 62, 0))
    assert "12 test images of only 3 of the 5 classes" in headline


def test_halves_or_a_protocol_given_later_turn_cross_validation_off():
    for overrides in ({"base_classes": "half"}, {"protocol": "paper"}):
        definition = load_definition("classifier", overrides)
        assert (definition.settings.select_on, "cross_validation is dropped" in " ".join(definition.notes)) == (
            "val",
            True,
        )
    assert load_definition("pre", {"select_on": "cross_validation"}).settings.base_classes == "all"
    with pytest.raises(InputError, match="base_classes: it does not go with"):
        load_definition("pre", {"select_on": "cross_validation", "base_classes": "half"})


@pytest.mark.parametrize("temperature", [0.2, 1, 30])
def test_the_temperature_is_the_one_that_the_labels_were_drawn_with(temperature):
    torch.manual_seed(0)
    logits = 2 * torch.randn(4000, 5)
    labels = logits.softmax(dim=1).multinomial(1)[:, 0]
    assert fit_temperature(temperature * logits, labels, 4000) == pytest.approx(temperature, rel=0.06)


def test_ten_right_answers_do_not_make_it_certain():
    logits, labels = torch.eye(2).repeat(5, 1), torch.arange(2).repeat(5)
    assert (logits[0] / fit_temperature(logits, labels, 10)).softmax(dim=0)[0] == pytest.approx(11 / 12, abs=1e-3)


@pytest.mark.parametrize("blur", [0, 0.03])
@pytest.mark.parametrize("rate", [0, 0.05, 0.2])
def test_the_rate_of_false_alarms_is_the_one_asked_for_even_among_copies(rate, blur):
    torch.manual_seed(0)
    centres = 1.5 * torch.randn(5, 32)
    own, new, strangers = (
        torch.nn.functional.normalize(centres[labels] + torch.randn(len(labels), 32), dim=-1)
        for labels in (torch.arange(800) % 4, torch.arange(2000) % 4, torch.full((200,), 4))
    )
    copies = torch.cat([own, torch.nn.functional.normalize(own + blur * torch.randn_like(own), dim=-1)])
    calibration = calibration_of(
        1, copies, torch.arange(1600) % 4, torch.arange(1600), torch.zeros(1, 2, dtype=torch.long)
    )
    threshold = calibration.threshold(rate)
    assert (calibration.nearness(new) < threshold).float().mean() == pytest.approx(rate, abs=0.03)
    assert (calibration.nearness(strangers) < threshold).float().mean() == pytest.approx(1 if rate else 0, abs=0.01)


def test_predict_tells_unknown_images_among_the_classes_that_it_knows(done, photos, tmp_path, cli):
    stripes = Image.fromarray(np.uint8(255 * (np.indices((16, 16, 3))[1] // 4 % 2)))
    stripes.save(tmp_path / "stripes.png")
    prompt, owl = pretune.load_prompt(done.out), photos / "owl/0.png"
    strange, known = prompt.predict([stripes, owl])
    assert (strange.unknown, known.unknown, strange.label in SIZES) == (True, False, True)
    assert known.confidence == known.probabilities["owl"]
    assert prompt.predict([stripes], false_alarms=0)[0].unknown is False
    assert prompt.predict([owl], ["cat", "dog"])[0].unknown is True
    assert prompt.predict([stripes], ["cat", "zebra"])[0].unknown is None

    rows = csv.DictReader(io.StringIO(cli("predict", done.out, "stripes.png", owl, "--csv").stdout))
    assert [row["unknown"] for row in rows] == ["true", "false"]
    assert cli("predict", done.out, "stripes.png").stdout.splitlines()[2].rstrip().endswith("unknown")
    assert "For 5%, give 0.05" in cli("predict", done.out, owl, "--false-alarms", 5, status=2).stderr


def test_the_interval_is_wilsons_and_widens_with_uneven_classes():
    labels = np.arange(100) % 2
    even = Estimate.of(np.where(np.arange(100) < 90, labels, 1 - labels), labels, np.arange(100))
    assert (even.balanced, even.low, even.high) == (90, 82.56, 94.48)
    labels = np.array([0] * 95 + [1] * 5)
    assert Estimate.of(labels, labels, np.arange(100)).low == pytest.approx(
        100 * 19 / (19 + NormalDist().inv_cdf(0.975) ** 2), abs=0.01
    )


def test_the_calibration_error_weighs_each_bin_by_its_images():
    confidence, is_right = np.array([0.95] * 3 + [0.55], np.float32), np.array([True, True, False, True])
    assert calibration_error(confidence, is_right) == pytest.approx(0.75 * (0.95 - 2 / 3) + 0.25 * 0.45)


@pytest.mark.parametrize(
    ("scores", "says"), [((70, 76, 80), "gained 5.0"), ((80, 81, 80.5), "flattened"), ((90, 97, 100), "Hardly")]
)
def test_the_outlook_follows_the_curve(scores, says):
    assert says in outlook([*map(CurvePoint, (20, 40, 80), scores)])


def test_the_report_has_the_held_out_answers_and_the_wrong_labels_first(done, photos):
    page, [answers] = Page(Path(done.out)), Search.open(Path(done.out)).reviews.values()
    assert [*page.text][1:] == [
        *("verdict", "confusion-matrix", "each-class", "reliability", "would-more-images-help?"),
        *("worst-mistakes", "suspected-labels", "leaderboard", "table-for-a-paper", "differences"),
        *("over-the-seeds", "settings"),
    ]
    assert f"{done.classifier.test.low:.1f} to {done.classifier.test.high:.1f}" in page.text["verdict"]
    assert sorted(page.table("suspected-labels", "Image", "Label", "Likelier label")[:2]) == [
        (f"dog/stray {number}.png", "dog", "cat") for number in (1, 2)
    ]
    assert {"dog/stray 1.png", "dog/stray 2.png"} <= {each.get("title") for tag, each in page.tags if tag == "img"}
    assert sum(int(count) for [count] in page.table("confusions", "Images")) == done.classifier.fitted_images
    precisions, recalls, *_ = metrics.precision_recall_fscore_support(answers.labels, answers.predicted)
    assert {name: (float(p), float(r)) for name, p, r in page.table("classes", "Class", "Precision", "Recall")} == {
        name: pytest.approx((100 * p, 100 * r), abs=0.01) for name, p, r in zip(SIZES, precisions, recalls, strict=True)
    }
    sizes, scores = zip(*page.table("learning-curve", "Images", "Balanced accuracy"), strict=True)
    assert (len(sizes), float(scores[-1])) == (4, done.classifier.cross_validated.balanced)
    assert ["test images" in page.text[name] for name in ("reliability", "would-more-images-help?")] == [True, False]


def test_the_report_keeps_names_as_text_and_does_without_the_images(search, tmp_path):
    data = tiny.write_folders(tmp_path / "data", dict.fromkeys("abcd", 8))
    tiny.write_picture(data / "a/stray.png", 1)
    search(data, tmp_path / "out", class_names=dict(zip("abcd", [*AWKWARD[:2], "x", "y"], strict=True)))
    shutil.rmtree(data)
    page = Page(tmp_path / "out")
    assert "script" not in {tag for tag, _ in page.tags}
    assert page.table("suspected-labels", "Label", "Likelier label")[0] == (AWKWARD[0], "'=1+1")
    assert "--data" in page.text["suspected-labels"]


def test_grown_data_begins_a_round_that_encodes_only_what_is_new(search, tmp_path, tracking_uri):
    data, out = (
        tiny.write_folders(tmp_path / "data", dict.fromkeys(["p", "q", "r"], 15), prefix="grows"),
        tmp_path / "out",
    )
    first = search(data, out, trials=4, class_names={"p": "pig"})
    before = {file: file.read_bytes() for file in out.rglob("*") if file.is_file()}
    [old] = Search.open(out).listings.values()

    tiny.write_folders(data, dict.fromkeys(["p", "q", "r", "s"], 5), prefix="later")
    encoded, spy = [], Spy()
    spy.images = lambda doing, done, total: doing.startswith("Encoding") and encoded.append(total)
    second = search(data, out, spy, trials=2, class_names={"p": "pig", "s": "sheep"})
    [new] = Search.open(out).listings.values()
    assert (second.round, set(encoded), len(second.trials)) == (2, {20}, 2)
    assert any("round 2 begins" in note for note in spy.notes)
    assert set(old.images) <= set(new.images)
    assert set(old.pool) <= set(new.pool)
    assert second.trials[0].params == first.winner.params
    assert {file: file.read_bytes() for file in before} == before
    assert pretune.load_prompt(out).classes == ["pig", "q", "r", "sheep"]
    assert MlflowClient(tracking_uri).get_run(second.run_id).info.run_name == "out, round 2"
    assert search(data, out, trials=2, class_names={"p": "pig", "s": "sheep"}).trials == second.trials

    shutil.rmtree(out / "rounds/0002/trials")
    with pytest.warns(UserWarning, match="Round 2 has no winner yet"):
        assert pretune.load_prompt(out).classes == ["pig", "q", "r"]


def test_a_round_reruns_the_earlier_leaders_before_what_the_file_enqueues(search, folders, tmp_path):
    first = search(folders, tmp_path, enqueue=[{"method": "frozen", "head": "linear"}])
    (folders / "cat/0.png").rename(folders / "dog/relabelled.png")
    second = search(folders, tmp_path, trials=2)
    assert [run.params["head"] for run in (*first.trials, *second.trials)] == ["linear", "linear", "kernel"]


def test_other_data_or_other_settings_are_still_refused(done, search, photos, tmp_path):
    out = shutil.copytree(done.out, tmp_path / "out")
    with pytest.raises(InputError, match="holds a different search"):
        search(tiny.write_folders(tmp_path / "other", {"x": 5, "y": 5}), out)
    grown = tiny.write_folders(shutil.copytree(photos, tmp_path / "grown"), {"cat": 1}, prefix="more")
    with pytest.raises(InputError, match="resize: was"):
        search(grown, out, resize="backbone")
    assert not (out / "rounds").exists()


def test_rounds_go_on_from_storage_on_another_machine(search, folders, tmp_path):
    stored = {"storage": tmp_path / "storage"}
    search(folders, tmp_path / "a/out", **stored)
    tiny.write_picture(folders / "cat/more.png")
    second = search(folders, tmp_path / "b/out", **stored)
    fetched = search(folders, tmp_path / "c/out", spy := Spy(), **stored)
    assert (second.round, fetched.round, spy.started) == (2, 2, [])
    assert fetched.classifier == second.classifier
    assert pretune.load_prompt(tmp_path / "c/out").classes == ["cat", "dog", "owl", "red_fox"]
