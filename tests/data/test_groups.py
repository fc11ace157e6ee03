"""Images that belong together are found, are never divided, and count as one in every interval."""

import json
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageEnhance, ImageOps
from sklearn import datasets
from test_classifier import search  # noqa: F401
from test_report import Page
from watching import Spy

import pretune
from pretune.data.dataset import Dataset, Example, Grouping, Placement
from pretune.data.draw import cut_off
from pretune.data.groups.near_copies import Index, find_near_copies
from pretune.data.groups.sketch import Sketch, unit
from pretune.data.groups.splitting import split_by_groups
from pretune.decision.quality import Estimate
from pretune.decision.search import Search
from pretune.errors import InputError
from pretune.model.prompt import Prompt
from pretune.training.cross_validation import calibration_of

pytestmark = [pytest.mark.filterwarnings("ignore::UserWarning"), pytest.mark.usefixtures("without_onednn")]

COPIES = {
    "resized": lambda image: image.resize((image.width // 2, image.height // 2)),
    "mirrored": ImageOps.mirror,
    "cropped": lambda image: image.crop((8, 3, image.width - 5, image.height - 7)),
    "cropped in a corner": lambda image: image.crop((12, 9, *image.size)),
    "padded": lambda image: ImageOps.pad(image, (128, 128)),
    "mirrored and rotated": lambda image: ImageOps.mirror(image).rotate(15, Image.BICUBIC),
    "turned": lambda image: image.transpose(Image.Transpose.ROTATE_90),
    "brightened": lambda image: ImageEnhance.Brightness(image.rotate(4)).enhance(1.2),
}


def sets_among(images, labels=None):
    numbers, _ = find_near_copies([*map(Sketch.of, images)], labels or [0] * len(images))
    return sorted(np.flatnonzero(numbers == each).tolist() for each in set(numbers))


def save(image, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, quality=80)


def write_copies(folder, photos, kinds=("resized", "mirrored", "cropped")):
    """The labels mean nothing. A file's name ends in the number of its photo."""
    for number in photos:
        image, name = tiny.scene(number), "abcd"[number % 4]
        for kind, copy in {"original": image, **{kind: COPIES[kind](image) for kind in kinds}}.items():
            save(copy, folder / name / f"{kind} {number}.jpg")
    return folder


def photo_of(name):
    return int(Path(name).stem.split()[-1])


@pytest.mark.parametrize("kind", COPIES)
def test_each_kind_of_copy_joins_its_original_and_nothing_else(kind):
    originals = [*map(tiny.scene, range(12))]
    assert sets_among([*originals, *map(COPIES[kind], originals)]) == [[at, at + 12] for at in range(12)]


def test_many_copies_of_one_photo_are_one_set():
    many = [tiny.scene(0).crop((at, at // 2, 116 + at, 90 + at // 2)) for at in range(12)]
    assert sets_among([*many, *map(tiny.scene, range(1, 7))]) == [[*range(12)], *([at] for at in range(12, 18))]


def pan(seed, frames, side, step):
    wide = tiny.scene(seed, (side + frames * step, side))
    return [wide.crop((at * step, 0, at * step + side, side)) for at in range(frames)]


@pytest.mark.parametrize(("side", "step"), [(32, 1), (128, 24)], ids=["small frames", "a fast camera"])
def test_the_frames_of_each_video_are_one_set_although_its_ends_share_little(side, step):
    frames = [frame for seed in range(3) for frame in pan(seed, 15, side, step)]
    assert sets_among(frames) == [[*range(first, first + 15)] for first in (0, 15, 30)]


@pytest.mark.parametrize(("photos", "sizes"), [(0, [6] * 5), (3, [1, 1, 1, 30])])
def test_a_still_video_is_one_set_unless_its_class_has_nothing_else(photos, sizes):
    noise = np.random.default_rng(0).normal(0, 2, (30, 96, 128, 3))
    frames = [*map(Image.fromarray, (np.asarray(tiny.scene(9)) + noise).clip(0, 255).astype("uint8"))]
    assert sorted(map(len, sets_among([*frames, *map(tiny.scene, range(photos))]))) == sizes


def test_a_burst_from_several_sides_is_one_set_in_any_order():
    def view(seed, angle, box):
        return tiny.scene(seed, (260, 260)).rotate(angle).crop(box).resize((160, 160))

    views = [(0, (40, 40, 220, 220)), (25, (60, 50, 200, 190)), (-15, (70, 70, 230, 230))]
    assert sets_among([view(seed, *each) for each in views for seed in range(4)]) == [
        [n, n + 4, n + 8] for n in range(4)
    ]


def test_a_class_that_is_one_video_is_cut_into_stretches_with_a_warning(tmp_path, look):
    for seed, name in enumerate("ab"):
        for at, frame in enumerate(pan(seed, 40, 32, 2)):
            save(frame, tmp_path / name / f"{at}.png")
    check = look(tmp_path, select_on="cross_validation", shots="all")
    tested = sorted(photo_of(each.example.name) for each in check.selection.test if each.example.label == 0)
    assert tested == [*range(tested[0], tested[0] + 8)]
    assert any("nearly all the images resemble each other: a, b" in warning for warning in check.warnings)


@pytest.mark.parametrize("side", [8, 28, 96])
def test_digits_do_not_melt_into_one_group(side):
    digits = datasets.load_digits()
    places = digits.target[:400].argsort(kind="stable")
    greys = (Image.fromarray(np.uint8(255 - digits.images[at] * 255 / 16)) for at in places)
    sets = sets_among([each.resize((side, side)).convert("RGB") for each in greys], digits.target[places].tolist())
    assert len(sets) > 370


def test_nearly_blank_tiles_and_shapes_in_other_colours_are_no_copies():
    sea = np.random.default_rng(0).normal((30, 60, 90), 1.5, (40, 64, 64, 3)).astype("uint8")
    assert len(sets_among([*map(Image.fromarray, sea)])) == 40
    grey = tiny.scene(0).convert("L")
    red, blue = (ImageOps.colorize(grey, "black", colour) for colour in ("red", "blue"))
    assert sets_among([red, blue, ImageOps.mirror(red)], [0, 1, 2]) == [[0, 2], [1]]


@pytest.mark.parametrize("count", [300, 8000])
def test_the_index_finds_what_is_near_whether_or_not_it_has_cells(count):
    generator = np.random.default_rng(0)
    vectors = unit(generator.normal(size=(count, 16)))
    _, places = Index(vectors).nearest(unit(vectors[:200] + generator.normal(0, 0.03, (200, 16))), 3)
    assert places[:, 0].tolist() == [*range(200)]


def test_copies_of_meaningless_labels_claim_no_more_than_chance(search, tmp_path, cli):  # noqa: F811
    data, sharp = write_copies(tmp_path / "data", range(48), ["resized", "brightened"]), {"kernel_ridge": 0.01}
    quality = search(data, tmp_path / "out", **sharp).classifier
    assert (quality.test.groups, quality.test.images, quality.cross_validated.groups) == (8, 24, 40)
    assert quality.cross_validated.low < 25 < quality.cross_validated.high < 60
    assert search(data, tmp_path / "leaky", near_copies=False, **sharp).classifier.cross_validated.low > 30

    page = Page(tmp_path / "out")
    assert "on 24 test images in 8 groups" in page.text["verdict"]
    for row in page.table("classes", "Recall", "Recall low", "Recall high", "Images", "Groups"):
        recall, low, high, images, groups = map(float, row)
        assert (images, groups, low <= recall <= high, high - low > 24) == (36, 12, True, True)
    scored = json.loads(cli("evaluate", tmp_path / "out", "--data", data, "--all-images", "--json").stdout)
    assert scored["groups"] == 48
    low, high = scored["balanced_interval"]
    assert f"balanced accuracy {low:.1f} to {high:.1f}" in cli("evaluate", "out", "--data", data, "--all-images").stdout


def test_no_split_of_a_prompt_search_shares_a_photo_and_evaluate_finds_the_same_test(tmp_path, look, clip_name):
    data = write_copies(tmp_path / "data", range(40))
    check = look(data, shots="all", val_shots="all")
    train, val, test = (
        {photo_of(each.example.name) for each in getattr(check.selection, split)} for split in ("train", "val", "test")
    )
    assert (len(train), len(val), len(test), len(train | val | test)) == (20, 8, 12, 40)
    assert "160 images are near-copies of others, in 40 groups" in " ".join(check.notes)
    for near_copies in (True, False):
        overrides = {"data": data, "backbone": clip_name, "method": "zeroshot", "near_copies": near_copies}
        run = pretune.run_training(overrides=overrides, out=tmp_path / str(near_copies))
        assert pretune.load_prompt(run.prompt).evaluate(data).test == run.test


def test_what_the_datas_own_splits_share_is_left_out_of_training_and_counted(tmp_path, look):
    write_copies(tmp_path / "train", range(24), [])
    for number in (0, 1, 2, 30, 31):
        save(COPIES["cropped"](tiny.scene(number)), tmp_path / "test" / "abcd"[number % 4] / f"{number}.jpg")
    check = look(tmp_path, shots="all")
    assert sorted(photo_of(each.example.name) for each in (*check.selection.train, *check.selection.val)) == [
        *range(3, 24)
    ]
    assert len(check.selection.test) == 5
    assert "since a later split has a near-copy: 3 (train/a/original 0.jpg with test/a/0.jpg" in " ".join(
        check.warnings
    )


def test_a_benchmark_keeps_its_published_split(tmp_path, look):
    rows = {}
    for split, copy in {"train": COPIES["mirrored"], "val": COPIES["resized"], "test": COPIES["cropped"]}.items():
        rows[split] = [[f"{split}{number}.jpg", number % 2, "ab"[number % 2]] for number in range(4)]
        for number in range(4):
            save(copy(tiny.scene(number)), tmp_path / f"2750/{split}{number}.jpg")
    for name in ("split_zhou_EuroSAT.json", "split_mine.json"):
        (tmp_path / name).write_text(json.dumps(rows))
    assert len(look(tmp_path / "split_zhou_EuroSAT.json").selection.train) == 4
    with pytest.raises(InputError, match="all of the training images, so let pretune make the splits"):
        look(tmp_path / "split_mine.json")


@pytest.fixture
def patients(tmp_path):
    """Each patient has images in both classes."""
    names = [f"{name}/p{patient}/{patient} {at}.png" for name in "ab" for patient in range(10) for at in range(3)]
    for name in names:
        tiny.write_picture(tmp_path / "data" / name, "ab".index(name[0]))
    rows = [f"data/{name},{name[0]},{name.split('/')[1]}" for name in names]
    (tmp_path / "labels.csv").write_text("\n".join(["path,label,who", *rows]))
    return tmp_path


@pytest.mark.parametrize(("data", "naming"), [("data", {"group_level": 2}), ("labels.csv", {"columns.group": "who"})])
def test_a_named_group_stays_whole_across_classes(patients, look, clip_name, data, naming):
    selection = look(patients / data, shots="all", **naming).selection
    splits = [
        {Path(each.example.name).parent.name for each in part}
        for part in (selection.train, selection.val, selection.test)
    ]
    assert ([*map(len, splits)], len(set.union(*splits))) == ([5, 2, 3], 10)

    overrides = {"data": patients / data, "backbone": clip_name, "method": "zeroshot", **naming}
    prompt = pretune.load_prompt(pretune.run_training(overrides=overrides, out=patients / "out").prompt)
    assert prompt.evaluate(patients / data).groups == 3
    other = tiny.write_folders(patients / "other", {"a": 4, "b": 4})
    assert prompt.evaluate(other, all_images=True).groups == 8


def test_exported_copies_that_name_their_source_are_one_group_whatever_they_show(tmp_path, look):
    for at in range(24):
        tiny.write_picture(tmp_path / "ab"[at % 2] / f"IMG_{at // 6}_jpg.rf.{at:032x}.jpg")
    assert sorted(Counter(each.example.group for each in look(tmp_path).selection.pictures).values()) == [3] * 8


def test_a_black_frame_in_every_named_group_does_not_make_them_one(patients, look):
    for folder in (patients / "data").glob("*/*"):
        Image.new("RGB", (16, 16)).save(folder / "black.png")
    assert len({each.example.group for each in look(patients / "data", group_level=2).selection.test}) == 3


@pytest.mark.parametrize(("level", "cause"), [(1, "each class lies in one group"), (3, "no image lies that deep")])
def test_a_level_that_names_no_groups_is_refused(patients, look, level, cause):
    with pytest.raises(InputError, match=cause):
        look(patients / "data", group_level=level)


NAMES = st.sets(st.text("xyz012", min_size=1, max_size=3), min_size=1)
FILES = st.dictionaries(st.integers(0, 3), NAMES, min_size=1)


def fifth(files, earlier, group_of):
    examples = [
        Example(f"{label}/{name}", label, f"{label}/{name}".encode(), group_of(name))
        for label in sorted(files)
        for name in sorted(files[label])
    ]
    dataset = Dataset([*"abcd"], examples, [], [], cut=["val", "test"])
    return split_by_groups(
        dataset, "", Grouping(near_copies=False), pooled=True, earlier=earlier, steps=lambda *_: None
    )


def names(examples):
    return {example.name for example in examples}


@given(st.lists(FILES, min_size=2, max_size=4), st.sampled_from([lambda name: None, lambda name: name[:2]]))
def test_whatever_comes_and_goes_no_image_moves_from_training_to_testing(rounds, group_of):
    placement, trained = Placement(), set()
    for files in rounds:
        dataset = fifth(files, placement, group_of)
        assert not names(dataset.test) & trained
        assert not {each.group for each in dataset.test} & {each.group for each in dataset.train} - {None}
        placement, trained = dataset.placement, trained | names(dataset.train)
        assert fifth(files, placement, group_of) == dataset


@given(FILES, FILES)
def test_each_class_gets_its_fifth_and_test_images_stay_when_others_come(files, added):
    first = fifth(files, Placement(), lambda name: None)
    shares = {label: max(1, round(len(each) / 5)) for label, each in files.items() if len(each) > 2}
    assert Counter(example.label for example in first.test) == shares
    grown = {label: files.get(label, set()) | added.get(label, set()) for label in files | added}
    assert names(first.test) <= names(fifth(grown, first.placement, lambda name: None).test)


def test_a_class_of_few_large_groups_still_has_one_in_each_split():
    for sizes, expected in (([20, 20, 20], [20, 20, 20]), ([60, 4, 4, 4, 4], [12, 4, 60])):
        examples = [Example(f"{n} {at}.png", 0, Path(), str(n)) for n, size in enumerate(sizes) for at in range(size)]
        assert [len(part) for part in cut_off(examples, ["val", "test"]).values()] == expected


def test_a_later_round_tests_no_copy_of_a_trained_image_and_resumes_without_the_cache(search, tmp_path, monkeypatch):  # noqa: F811
    data, out = write_copies(tmp_path / "data", range(20), []), tmp_path / "out"
    search(data, out)
    [first] = Search.open(out).listings.values()
    write_copies(data, range(40), ["mirrored"])
    shutil.move(data / first.pool[0], (data / first.pool[0]).with_stem(f"renamed {photo_of(first.pool[0])}"))
    search(data, out)
    [second] = Search.open(out).listings.values()
    assert not {*map(photo_of, second.images)} & {*map(photo_of, first.pool)}
    assert Counter(second.labels) == dict.fromkeys(range(4), 4)

    monkeypatch.setenv("PRETUNE_CACHE", str(tmp_path / "empty"))
    monkeypatch.setattr("pretune.data.groups.near_copies._COPY", -1)  # as another release might judge
    search(data, out, Spy(), trials=2)
    assert (Search.open(out).manifest.round, [*Search.open(out).listings.values()]) == (2, [second])


def test_the_exported_configuration_of_a_later_round_repeats_it(search, tmp_path, cli):  # noqa: F811
    for size in (10, 25):
        data = tiny.write_folders(tmp_path / "data", dict.fromkeys("abc", size))
        search(data, tmp_path / "out")
    cli("export", "out")
    again = pretune.run_training(tmp_path / "out/export/config.yaml", out=tmp_path / "again")
    ours, theirs = (Prompt.load(Path(path)) for path in (again.prompt, tmp_path / "out/export/prompt.safetensors"))
    torch.testing.assert_close(ours.tensors | ours.calibration.tensors(), theirs.tensors | theirs.calibration.tensors())


def test_an_interval_is_as_wide_for_ten_copies_of_each_image_as_for_one():
    labels = np.arange(40) % 4
    predicted = np.where(np.arange(40) < 30, labels, -1)
    alone = Estimate.of(predicted, labels, np.arange(40))
    copied = Estimate.of(*(each.repeat(10) for each in (predicted, labels, np.arange(40))))
    assert (copied.low, copied.high, copied.groups, copied.images) == (alone.low, alone.high, 40, 400)


def test_false_alarms_are_as_rare_as_promised_when_the_images_came_in_bursts():
    torch.manual_seed(0)
    centres, groups = 1.5 * torch.randn(4, 32), torch.arange(300).repeat_interleave(4)
    own = (centres[torch.arange(300) % 4] + 0.7 * torch.randn(300, 32))[groups] + 0.7 * torch.randn(1200, 32)
    new = centres[torch.arange(2000) % 4] + torch.randn(2000, 32)
    own, new, marks = *(torch.nn.functional.normalize(each, dim=-1) for each in (own, new)), torch.zeros(1, 2).long()
    grouped, ungrouped = (calibration_of(1, own, groups % 4, each, marks) for each in (groups, torch.arange(1200)))
    rates = [(each.nearness(new) < each.threshold(0.05)).float().mean() for each in (grouped, ungrouped)]
    assert (rates[0], rates[1] > 0.15) == (pytest.approx(0.05, abs=0.025), True)
