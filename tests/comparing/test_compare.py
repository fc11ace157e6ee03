"""`pretune compare`, on stored searches and on prompts that it has to score."""

import json
import re
import shutil
from pathlib import Path
from statistics import NormalDist

import numpy as np
import pytest
import tiny

import pretune
from pretune.cluster.executor import RayExecutor
from pretune.decision.search import Search
from pretune.training.workers import InProcessExecutor

STORED = Path(__file__).parents[1] / "stored"
CONFIRMED, GRID, SINGLE = (STORED / name for name in ("confirmed-v1", "grid-v1", "search-v1"))


@pytest.fixture
def compare(cli):
    return lambda *arguments: json.loads(cli("compare", *arguments, "--json").stdout)


@pytest.fixture
def refusal(cli):
    return lambda *arguments: cli("compare", *arguments, status=2).stderr


def rewrite(file, change):
    document = json.loads(file.read_text())
    change(document)
    file.write_text(json.dumps(document))


def interval(score):
    return score["difference"], score["low"], score["high"]


def said(result, words):
    return any(words in remark for remark in result["remarks"])


def won_by_its_trial(folder, copy):
    """Return a copy of the confirmed search, in which the defaults did badly on validation."""
    shutil.copytree(folder, copy)
    for file in copy.glob("confirmations/*/record.json"):
        rewrite(file, lambda run: run["source"] is None and run["outcome"].update(objective=0))
    return copy


def test_a_winner_against_a_baseline_is_the_verdicts_comparison_on_its_own_and_needs_nothing_heavy(fresh_cli):
    done = fresh_cli(
        "compare", SINGLE, SINGLE / "baselines/0002/prompt.safetensors", "--json", PYTHONPROFILEIMPORTTIME="1"
    )
    result, search = json.loads(done.stdout), Search.open(SINGLE)
    [expected] = [each for each in search.verdict.comparisons if each.kind == "defaults"]
    difference, low, high = interval(result["scores"]["h"])
    widening = NormalDist().inv_cdf(1 - 0.025 / len(search.verdict.comparisons)) / NormalDist().inv_cdf(0.975)
    assert (difference, widening * (high - low)) == pytest.approx(
        (expected.difference, expected.high - expected.low), abs=0.03
    )
    assert [result["scores"][half]["a"] for half in ("base", "new", "h")] == [20.0, 24.0, 21.82]
    assert (result["a"]["name"], result["b"]["name"], result["images"]) == ("trial 3", "pre defaults", 100)
    assert result["covers"] == ["images"]
    assert re.findall(r"\| +(torch|ray|optuna|mlflow)$", done.stderr, re.MULTILINE) == []


def test_confirmed_searches_are_paired_by_seed(cli, compare, tmp_path):
    other = won_by_its_trial(CONFIRMED, tmp_path / "other")
    result = compare(CONFIRMED, other)
    assert result["a"]["seeds"] == result["b"]["seeds"] == [1001, 2001]
    assert result["covers"] == ["images", "seeds"]
    assert interval(result["scores"]["h"]) == pytest.approx((-0.88, -71.68, 69.99), abs=0.1)
    assert re.search(
        r"(?s)B: other \(trial 1\).*within noise.*2 seeds of each", cli("compare", CONFIRMED, "other").stdout
    )

    for file in other.glob("confirmations/*/record.json"):
        rewrite(file, lambda run: run.update(draw=run["draw"] + 1, seed=run["seed"] + 1))
    result = compare(CONFIRMED, other)
    assert result["b"]["seeds"] == [1002, 2002]
    assert said(result, "different seeds")


def test_against_one_seed_a_confirmed_search_gives_its_best_prompt(compare):
    result = compare(CONFIRMED, CONFIRMED / "refits/0000")
    assert (result["a"]["seeds"], result["scores"]["h"]["a"]) == ([2001], 30.4)
    assert said(result, "has 2 seeds")


def test_several_data_sets_are_compared_each_alone_and_in_the_mean(compare):
    search = Search.open(GRID)
    result = compare(search.folder.folder_of(search.winner), GRID / "probes/0000")
    assert interval(result["scores"]["balanced"]) == pytest.approx((-45.83, -55.19, -34.48), abs=0.011)
    alone = compare(search.folder.folder_of(search.winner, "ten"), GRID / "probes/0000")
    assert alone["scores"]["balanced"] == result["datasets"]["ten"]
    assert said(alone, "left out: colours")


def test_a_run_of_a_classifiers_later_round_is_found(compare):
    folder = STORED / "classifier-v2"
    result = compare(folder, folder / "rounds/0002/baselines/0000")
    assert result["scores"]["balanced"]["a"] == Search.open(folder).winner.result.balanced.test
    assert result["b"]["name"] == "zero-shot"


@pytest.fixture
def changed(tmp_path):
    """Return a copy of a search in which the listing is another."""

    def change(how):
        copy = shutil.copytree(SINGLE, tmp_path / "changed")
        rewrite(copy / "data/digits.json", how)
        return copy

    return change


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda listing: listing.update(base_count=4), "base on one side and new on the other: 4"),
        (lambda listing: listing["classes"].append("ten"), "only one of them has ten"),
        (lambda listing: listing["classes"].reverse(), "different base classes"),
        (lambda listing: listing.update(images=[f"x{name}" for name in listing["images"]]), "no test image in common"),
    ],
)
def test_scores_that_do_not_compare_are_refused(refusal, changed, change, message):
    text = refusal(SINGLE, changed(change))
    assert message in text
    assert "--data" in text


def test_only_images_with_one_name_and_one_class_are_paired(compare, changed):
    def change(listing):
        listing["pool"] = listing["images"][:3]
        listing["images"][:5] = "abcde"
        listing["labels"][5] = 1

    result = compare(SINGLE, changed(change))
    assert (result["images"], interval(result["scores"]["h"])) == (94, (0, -2.9, 2.9))
    assert said(result, "trained or validated on 3 of them")
    assert said(result, "1 have another class")


def test_images_are_paired_whatever_their_order_and_their_classes_words(compare, changed):
    def change(listing):
        listing["classes"] = [f"the digit {name}" for name in listing["classes"]]
        listing["images"].reverse()
        listing["labels"].reverse()

    other = changed(change)
    file = other / "trials/0003/predictions.npy"
    np.save(file, np.load(file)[::-1])
    result = compare(SINGLE, other)
    assert (result["images"], interval(result["scores"]["h"])) == (100, (0, -2.72, 2.72))
    assert said(result, "different words")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([SINGLE, "nowhere"], "There is nothing at"),
        ([SINGLE, STORED], "holds neither a search nor"),
        ([SINGLE, STORED / "export-v1"], "has no stored predictions. Give labelled images to score it on: --data"),
        ([CONFIRMED, CONFIRMED / "trials/0000"], "only a refit of it is tested"),
        ([SINGLE, GRID], "has the data sets digits"),
        ([GRID, GRID, "--data", "digits"], "has a prompt for each data set"),
        ([SINGLE, SINGLE, "--device", "cpu"], "no use for --device"),
        ([SINGLE, SINGLE, "--data", "digits", "--set", "lr=1"], "compare has no use for lr"),
    ],
)
def test_bad_input_names_its_cause(refusal, arguments, message):
    assert message in refusal(*arguments)


def test_a_search_without_a_winner_is_refused_and_an_unfinished_one_is_marked(compare, refusal, tmp_path):
    other = shutil.copytree(SINGLE, tmp_path / "other")
    shutil.rmtree(other / "trials/0003")
    result = compare(SINGLE, other)
    assert said(result, "its winner may change")
    assert said(result, "6 and 5 trials")
    shutil.rmtree(other / "trials")
    assert "has no complete trial yet" in refusal(SINGLE, other)


@pytest.fixture(scope="module")
def searched(clip_name, tmp_path_factory, tracking_uri):
    """Return a call that runs a search of one short trial."""

    def search(data, space="pre", **overrides):
        out = tmp_path_factory.mktemp("search")
        given = {"data": str(data), "backbone": clip_name, "trials": 1, "views": 1}
        given |= {"epochs": 2, "shots": 4} if space == "pre" else {}
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(RayExecutor, "run", InProcessExecutor(gpu=False).run)
            pretune.run_search(space, overrides=given | overrides, out=out, tracking_uri=tracking_uri)
        return out

    return search


@pytest.fixture(scope="module")
def own(searched, images):
    return searched(images, objective="all")


def test_a_prompt_that_is_scored_anew_gives_the_answers_that_its_search_stored(compare, own, images, tmp_path):
    prompt = shutil.copy(pretune.load_search(own).winner.prompt, tmp_path / "copy.safetensors")
    result = compare(own, prompt, "--data", images)
    assert (result["a"]["stored"], result["b"]["stored"], result["metric"]) == (True, False, "all")
    assert {name: (each["b"], each["difference"]) for name, each in result["scores"].items()} == {
        name: (value, 0) for name, value in vars(pretune.load_search(own).winner.test).items()
    }
    assert said(result, "are not known")


def test_the_images_that_a_search_trained_or_validated_on_are_left_out(compare, own, images):
    result = compare(own, own / "baselines/0000", "--data", images, "--all-images")
    assert result["images"] == 6 * 20 - 3 * 4 - 6 * 6
    assert said(result, "48 were trained or validated on")


def test_so_are_those_of_a_confirmation_that_the_latest_start_did_not_ask_for(compare, own, images, tmp_path):
    copy = shutil.copytree(own, tmp_path / "copy")
    rerun = shutil.copytree(copy / "baselines/0001", copy / "confirmations/0000")
    rewrite(rerun / "record.json", lambda run: run.update(role="confirmation", number=0, seed=1001, draw=1001))
    result = compare(copy / "baselines/0000", rerun, "--data", images, "--all-images")
    assert result["images"] < 6 * 20 - 3 * 4 - 6 * 6
    assert said(result, f"trained or validated on by {rerun}")
    assert not said(result, "baselines/0000")


def test_the_same_file_names_in_other_data_are_found_out(compare, refusal, searched, own, images, tmp_path):
    data = shutil.copytree(images, tmp_path / "data")
    tiny.write_picture(data / "images/0/19.png")
    other = searched(data)
    result = compare(own, other)
    assert (result["images"], result["metric"], [*result["scores"]]) == (35, "h", ["h", "base", "new"])
    assert said(result, "1 share only their names")
    assert said(result, "Only one side stored its answers among all")

    shutil.rmtree(data)
    assert "but not the same data" in refusal(own, other)
    rewrite(other / "search.json", lambda manifest: manifest["settings"].update(val_shots=3))
    assert said(compare(own, other), "taken to be the same")
    assert [*compare(own, other, "--data", images)["scores"]] == ["h", "base", "new", "all"]


@pytest.mark.usefixtures("rough_probe")
def test_a_classifier_is_never_scored_on_images_that_it_was_fitted_to(compare, refusal, searched, folders, tmp_path):
    search = searched(folders, "classifier")
    assert "were trained or validated on" in refusal(search, search / "baselines/0000", "--data", folders)
    more = tiny.write_folders(tmp_path / "more", dict.fromkeys(["cat", "dog", "owl", "red_fox"], 2), prefix="new")
    shutil.copy(folders / "cat/0.png", more / "cat/renamed.png")
    result = compare(search, search / "baselines/0000", "--data", more, "--all-images")
    assert (result["images"], result["metric"]) == (8, "balanced")
