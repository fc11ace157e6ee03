"""Using a prompt: predict, evaluate and explain, from Python and from the command line."""

import csv
import io
import json
import shutil
from dataclasses import replace
from pathlib import Path

import open_clip
import pytest
import tiny
import torch
from PIL import Image
from rich.console import Console
from sklearn import metrics

import pretune
from pretune.backbone.loading import load_backbone
from pretune.data.benchmarks import BENCHMARKS
from pretune.errors import InputError
from pretune.inference.assessment import Assessment, ClassResult
from pretune.migrate import FORMAT_VERSION
from pretune.model.prompt import Prompt
from pretune.parts.core.registry import BUILT_IN
from pretune.report.usage import assessment_summary
from pretune.results import Provenance, Score

AWKWARD = [
    "=1+1",
    "AC/DC {} {0}",
    "cr\u00e8me_br\u00fbl\u00e9e",
    "\u732b, \u72ac",
    "007",
    "<|endoftext|>",
    "</s>",
    "[bold]<end_of_text>",
]
SIZES = {"n01": 20, "n02": 10, "owl": 10, "red_fox": 30}

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return tiny.write_folders(tmp_path_factory.mktemp("photos"), SIZES)


@pytest.fixture(scope="module")
def run(clip_name, photos, tmp_path_factory):
    """A run on a copy of the photos, which is then deleted."""
    copy = shutil.copytree(photos, tmp_path_factory.mktemp("training") / "photos")
    classes = {"class_names": {"n01": "cat", "n02": "dog"}, "base_classes": ["n01", "red_fox"]}
    overrides = {"data": copy, "backbone": clip_name, "epochs": 30, "lr": 0.02, "resize": "pad", "views": 1, **classes}
    result = pretune.run_training(overrides=overrides, out=tmp_path_factory.mktemp("run"))
    shutil.rmtree(copy)
    return result


@pytest.fixture(scope="module")
def prompt(run):
    return pretune.load_prompt(run.prompt)


def test_zero_shot_probabilities_equal_open_clips(clip_name, photos, tmp_path):
    run = pretune.run_training(overrides={"method": "zeroshot", "data": photos, "backbone": clip_name}, out=tmp_path)
    images, names = [Image.open(file) for file in sorted(photos.glob("*/[0-2].png"))], ["yak", "emu", "sea lion"]
    model, _, transform = open_clip.create_model_and_transforms(clip_name)
    text = open_clip.get_tokenizer(clip_name)([f"a photo of a {name}." for name in names])
    expected = model.eval().get_logits(torch.stack([*map(transform, images)]), text)[0].softmax(dim=1)
    loaded = pretune.load_prompt(tmp_path)
    predictions = loaded.predict(images, names)
    torch.testing.assert_close(torch.tensor([[*each.probabilities.values()] for each in predictions]), expected)
    assert [each.label for each in predictions] == [names[index] for index in expected.argmax(dim=1)]
    assert not any(each.trained for each in loaded.predict(images))
    assert (loaded.evaluate(photos).test, loaded.explain()) == (run.test, [])


def test_evaluate_repeats_the_runs_score_with_its_names_and_halves(prompt, run, photos):
    result = prompt.evaluate(photos)
    assert result.test == run.test
    assert [(each.name, each.trained, each.images) for each in result.classes] == [
        ("cat", True, 6),
        ("red_fox", True, 9),
        ("dog", False, 3),
        ("owl", False, 3),
    ]


def test_recalls_and_confusions_are_those_of_the_predictions(prompt, photos):
    files = sorted(photos.glob("*/*.png"))
    truth = [{"n01": "cat", "n02": "dog"}.get(file.parent.name, file.parent.name) for file in files]
    predicted = [each.label for each in prompt.predict(map(Image.open, files))]
    result = prompt.evaluate(photos, all_images=True)
    assert result.confusion == metrics.confusion_matrix(truth, predicted, labels=prompt.classes).tolist()
    recalls = 100 * metrics.recall_score(truth, predicted, labels=prompt.classes, average=None)
    assert [each.recall for each in result.classes] == pytest.approx(recalls, abs=0.01)
    assert result.accuracy == pytest.approx(100 * metrics.accuracy_score(truth, predicted), abs=0.01)
    assert result.balanced_accuracy == pytest.approx(recalls.mean(), abs=0.01)
    assert 0 < result.accuracy < 100


def test_on_another_data_set_every_class_is_new_unless_halves_are_asked_for(prompt):
    result = prompt.evaluate("digits", overrides={"test_shots": 3})
    assert (result.test.base, result.test.new, result.test.h) == (None, result.accuracy, None)
    assert prompt.evaluate("digits", overrides={"base_classes": "half", "test_shots": 3}).test.h is not None
    with pytest.raises(InputError, match="no use for lr"):
        prompt.evaluate("digits", overrides={"lr": 1})


def test_the_classes_that_a_held_out_folder_lacks_still_compete(prompt, tmp_path):
    tiny.write_folders(tmp_path / "test", {"Red Fox": 4, "n01": 2})
    result = prompt.evaluate(tmp_path)
    assert result.test.new is None
    assert [(each.name, each.images) for each in result.classes] == [("Red Fox", 4), ("cat", 2), ("dog", 0), ("owl", 0)]


def test_a_label_that_unrelated_data_shares_by_chance_keeps_neither_words_nor_half(prompt, tmp_path):
    result = prompt.evaluate(tiny.write_folders(tmp_path, {"n01": 4, "n07": 4, "n08": 4}))
    assert ([each.name for each in result.classes], result.test.base) == (["n01", "n07", "n08"], None)


def test_halves_follow_the_labels_whatever_the_words(prompt, photos, clip_name, tmp_path):
    renamed = prompt.evaluate(photos, overrides={"class_names": {"n01": "kitten"}})
    assert [each.name for each in renamed.classes] == ["kitten", "red_fox", "dog", "owl"]
    twice = {"data": photos, "backbone": clip_name, "epochs": 2, "class_names": {"n01": "owl"}}
    assert (
        pretune.run_training(overrides=twice, out=tmp_path).test == pretune.load_prompt(tmp_path).evaluate(photos).test
    )


def test_a_published_split_is_marked_so_unless_new_was_trained_on(prompt, images, tmp_path, monkeypatch):
    """The benchmark shares `cat` and `dog` with the prompt, as Pets shares names with ImageNet."""
    folder = shutil.copytree(images, tmp_path / "dtd")
    (folder / "split.json").rename(folder / BENCHMARKS["dtd"].listing)
    monkeypatch.setitem(BENCHMARKS, "dtd", replace(BENCHMARKS["dtd"], sizes=[48, 36, 36], listing_sha256=None))
    result = prompt.evaluate(folder)
    assert (result.provenance.published_split, result.test) == (True, Score(new=result.accuracy, all=result.accuracy))
    with pytest.warns(UserWarning, match="New includes classes that the prompt was trained on: cat"):
        assert not prompt.evaluate(folder, overrides={"base_classes": ["dog", "river"]}).provenance.published_split


@pytest.mark.parametrize("count", [4, 8, 9, 16])
def test_no_figure_or_name_is_cut_on_a_narrow_terminal(count):
    classes = [ClassResult(f"cougar_body_{index}", True, 120, 100.0, (96.9, 100)) for index in range(count)]
    result = Assessment(
        Score(),
        100,
        100,
        (99, 100),
        (99, 100),
        120 * count,
        classes,
        (120 * torch.eye(count)).int().tolist(),
        Provenance(),
    )
    console = Console(file=io.StringIO(), width=80)
    console.print(*assessment_summary(result, 80))
    rows = [line.split() for line in console.file.getvalue().splitlines()[2 : 2 + count]]
    assert [(row[1], row[4:].count("120")) for row in rows] == [(each.name, int(count <= 8)) for each in classes]


def test_the_nearest_words_of_a_phrase_are_its_own(run, clip, tmp_path):
    phrase = clip.text.embed(clip.text.tokenizer.encode("a small red dog"))
    nudged = phrase + 0.01 * torch.eye(4, 32)
    (tmp_path / "prompt").write_bytes(Prompt.load(Path(run.prompt)).with_member(tensors={"context": nudged}).to_bytes())
    vectors = pretune.load_prompt(tmp_path / "prompt").explain(3)
    assert [(words[0].word, words[0].distance) for words in vectors] == [
        (word, 0.01) for word in ("a", "small", "red", "dog")
    ]
    assert all(0.01 < second.distance <= third.distance for _, second, third in vectors)


@pytest.mark.parametrize("source", ["clip", "siglip", "transformers' clip", "open_clip with transformers' tokenizer"])
def test_no_name_becomes_a_special_token(request, run, source, tmp_path, siglip_name):
    if source.startswith("open_clip"):
        name = tiny.write_open_clip(tmp_path, text={"hf_tokenizer_name": "any", "vocab_size": 60, "pool_type": "last"})
        for file in Path(siglip_name.partition(":")[2]).glob("*"):
            if "token" in file.name or file.suffix == ".model":
                shutil.copy(file, tmp_path)
        backbone = load_backbone(name)
    else:
        backbone = (
            request.getfixturevalue(source)
            if " " not in source
            else load_backbone(tiny.write_transformers_clip(tmp_path))
        )
    frame = backbone.text.tokenizer
    sentences = BUILT_IN.parts_of(run.params | {"init": "random"}).sentences(AWKWARD, frame)
    assert not {*frame.start, frame.end} & {token for sentence in sentences for token in sentence}
    assert frame.spell(frame.encode("a")[0]) == "a"


def test_awkward_names_pass_through_training_and_into_a_spreadsheet_as_text(cli, clip_name, tmp_path):
    with (tmp_path / "labels.csv").open("w", newline="") as file:
        for label, name in enumerate(AWKWARD):
            paths = [tiny.write_picture(tmp_path / f"-{label}/{index}.png", label) for index in range(4)]
            csv.writer(file).writerows([path.relative_to(tmp_path), name] for path in paths)
    overrides = {"data": tmp_path / "labels.csv", "backbone": clip_name, "epochs": 2, "base_classes": "all"}
    pretune.run_training(overrides=overrides, out=tmp_path / "run")
    assert pretune.load_prompt(tmp_path / "run").classes == sorted(AWKWARD)
    done = cli("predict", "run", "./-0", "--csv", "--classes", '=1+1, "=2, 3"')
    header, *rows = csv.reader(io.StringIO(done.stdout))
    assert header == ["image", "label", "trained", "p(=1+1)", "p(=2, 3)"]
    assert [row[0] for row in rows] == [f"'-0/{index}.png" for index in range(4)]
    assert {(row[1], row[2]) for row in rows} <= {("'=1+1", "true"), ("'=2, 3", "false")}


def test_the_predict_command_agrees_with_python_and_marks_untrained_names(cli, run, prompt, photos, tmp_path):
    shutil.copytree(photos / "owl", tmp_path / "new/deep")
    (tmp_path / "new/broken.jpg").write_text("")
    arguments = ["predict", run.prompt, "new", photos / "n01/0.png"]
    assert "new/broken.jpg: an empty file" in cli(*arguments, status=2).stderr
    done = cli(*arguments, "--skip-broken", "--json")
    printed = json.loads(done.stdout)
    assert [each["image"] for each in printed] == [
        *(f"new/deep/{index}.png" for index in range(10)),
        str(arguments[-1]),
    ]
    expected = prompt.predict(Image.open(tmp_path / each["image"]) for each in printed)
    for each, prediction in zip(printed, expected, strict=True):
        assert (each["label"], each["trained"]) == (prediction.label, prediction.label in ("cat", "red_fox"))
        assert each["probabilities"] == pytest.approx(prediction.probabilities, abs=1e-4)
    assert "never trained on dog, owl." in done.stderr
    table = cli("predict", run.prompt, "new/deep/0.png", "--classes", "Cat,[red]\x1b[2J").stdout
    assert "[red]\\x1b[2J *" in table
    assert "Cat *" not in table


def test_the_evaluate_and_explain_commands(cli, run, prompt, photos):
    printed = cli("evaluate", Path(run.prompt).parent, "--data", photos).stdout
    assert f"H {run.test.h:.1f}" in printed
    assert "Not the published split or backbone" in printed
    printed = json.loads(cli("evaluate", run.prompt, "--data", photos, "--json").stdout)
    assert (printed["test"], len(printed["confusion"])) == (vars(run.test), 4)
    nearest = prompt.explain()[0][0]
    assert f"{nearest.word} ({nearest.distance:.4f})" in cli("explain", run.prompt).stdout


def test_a_prompt_without_names_needs_them_and_claims_nothing_about_its_training(run, tmp_path):
    nameless = replace(Prompt.load(Path(run.prompt)), classes={"base": [], "new": []}, labels=[])
    (tmp_path / "prompt").write_bytes(nameless.to_bytes())
    prompt, images = pretune.load_prompt(tmp_path / "prompt"), [Image.new("RGB", (4, 4))]
    assert (prompt.classes, prompt.predict(images, ["cat", "dog"])[0].trained) == ([], None)
    with pytest.raises(InputError, match="imported without class names"):
        prompt.predict(images)


def test_a_moved_backbone_is_accepted_and_another_is_refused(run, prompt, clip_name, tmp_path):
    moved = shutil.copytree(clip_name.partition(":")[2], tmp_path / "moved")
    assert pretune.load_prompt(run.prompt, backbone=f"local-dir:{moved}").explain() == prompt.explain()
    with pytest.raises(InputError, match="was learned on the backbone"):
        pretune.load_prompt(run.prompt, backbone=tiny.write_open_clip(tmp_path / "other", seed=1, quick_gelu=True))
    with pytest.raises(InputError, match="Say where that model is now"):
        pretune.load_prompt(run.prompt, backbone=f"local-dir:{tmp_path}/gone")


@pytest.mark.parametrize(
    "damage",
    [
        lambda file: file[:-9],
        lambda file: file[:-9] + bytes([file[-9] ^ 1]) + file[-8:],
        lambda file: file.replace(b"red_fox", b"red_fix"),
        lambda file: file.replace(b"format_version", b"other_metadata"),
        lambda file: b"",
        lambda file: b"\x80\x04a pickle",
    ],
    ids=["cut short", "a bit in the context", "a letter in a name", "not pretune's", "empty", "pickle"],
)
def test_a_damaged_prompt_is_refused(run, tmp_path, damage):
    (tmp_path / "prompt").write_bytes(damage(Path(run.prompt).read_bytes()))
    with pytest.raises(InputError, match="is damaged, or is not a prompt file"):
        pretune.load_prompt(tmp_path / "prompt")


def test_a_newer_or_missing_prompt_is_refused(run, tmp_path, monkeypatch):
    whole = Prompt.load(Path(run.prompt))
    with monkeypatch.context() as patch:
        patch.setattr("pretune.model.prompt.FORMAT_VERSION", FORMAT_VERSION + 1)
        (tmp_path / "newer").write_bytes(whole.to_bytes())
    for name, message in {"newer": "newer pretune", "absent": "There is no prompt", ".": "holds neither"}.items():
        with pytest.raises(InputError, match=message):
            pretune.load_prompt(tmp_path / name)


@pytest.mark.parametrize(
    ("images", "classes", "message"),
    [
        (Image.new("RGB", (4, 4)), None, "takes lists"),
        (["cat.jpg"], None, "cat.jpg: No such file"),
        ([b"bytes"], None, "PIL images and paths"),
        ([], ["cat", "cat", ""], "At least two class names"),
        ([Image.new("RGB", (4, 4))], ["cat", "very " * 40 + "long"], "very long: 46 tokens"),
    ],
)
def test_predict_refuses_bad_arguments(prompt, images, classes, message):
    with pytest.raises(InputError, match=message):
        prompt.predict(images, classes)
