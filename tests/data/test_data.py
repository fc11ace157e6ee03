import io
import json
import shutil
from collections import Counter

import pytest
import tiny
from PIL import Image

from pretune.data.dataset import Dataset, Example
from pretune.data.draw import draw_shots
from pretune.data.sources import load_dataset
from pretune.errors import InputError
from pretune.observer import Observer


def examples(labels):
    return [Example(str(row), label, b"") for row, label in enumerate(labels)]


def edit_split(folder, change):
    split = json.loads((folder / "split.json").read_text())
    change(split)
    (folder / "split.json").write_text(json.dumps(split))


def test_the_draw_picks_coops_rows():
    drawn = draw_shots(Dataset(["a"], examples([0] * 60), [], []), shots=16, val_shots=4, seed=1)
    assert [int(each.name) for each in drawn.train] == [8, 36, 54, 51, 48, 4, 16, 7, 31, 55, 28, 30, 41, 24, 13, 6]


def test_the_draw_takes_classes_as_they_appear_and_short_ones_whole():
    rows = examples([2] * 3 + [1] * 60 + [0] * 20)
    drawn = draw_shots(Dataset(["a", "b", "c"], rows, rows, rows), shots=16, val_shots="all", seed=1)
    assert [int(each.name) for each in drawn.train[:6]] == [0, 1, 2, 3 + 8, 3 + 36, 3 + 54]
    assert drawn.val == drawn.test == rows


def test_digits_are_dark_on_white_in_three_separate_splits():
    digits = load_dataset("digits")
    assert (digits.classes, digits.augment) == (list("0123456789"), "none")
    assert Counter(each.label for each in digits.test) == dict.fromkeys(range(10), 20)
    every = digits.train + digits.val + digits.test
    assert len({each.read() for each in every}) == len(every)
    assert Image.open(io.BytesIO(digits.test[0].read())).getpixel((0, 0)) == 255


def test_a_folder_in_coops_layout(images):
    dataset = load_dataset(str(images))
    assert (dataset.classes, dataset.template) == (tiny.CLASSES, "a photo of a {}.")
    assert (len(dataset.train), len(dataset.val), len(dataset.test)) == (48, 36, 36)
    assert load_dataset(str(images / "split.json")) == dataset


def test_base_is_the_larger_half_of_the_sorted_labels(images_copy, look):
    def relabel(split):
        for part, rows in split.items():
            split[part] = [[path, 100 - 10 * label, name] for path, label, name in rows if label < 5]

    edit_split(images_copy, relabel)
    dataset = load_dataset(str(images_copy))
    assert (dataset.classes, look(images_copy).selection.classes.base_count) == (tiny.CLASSES[4::-1], 3)
    assert {each.label for each in dataset.test if each.name.startswith("0/")} == {4}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_split_file_saved_on_windows_gives_the_same_data(images_copy, encoding):
    clean, file = load_dataset(str(images_copy)), images_copy / "split.json"
    text = json.dumps(json.loads(file.read_text()), indent=2).replace("/", "\\\\").replace("\n", "\r\n")
    file.write_bytes(text.encode(encoding))
    assert load_dataset(str(images_copy)) == clean


def test_an_accent_is_the_same_however_it_is_encoded(images_copy):
    def rename(split):
        for row, spelling in zip(split["train"], ["caf\u00e9", "cafe\u0301"] * 4, strict=False):
            row[2] = spelling

    edit_split(images_copy, rename)
    assert load_dataset(str(images_copy)).classes[0] == "caf\u00e9"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda split: split.pop("val"), "has no 'val' list"),
        (lambda split: split["train"].append(["0/0.png", "cat"]), r"train\[48\]"),
        (lambda split: split["test"].append(["9/0.png", 9, "owl"]), "label 9 is in test but not in train"),
        (lambda split: split["train"].append(["0/x.png", 0, "kitten"]), "called both 'cat' and 'kitten'"),
        (lambda split: split["test"].append(split["val"][0]), "0/8.png, are in an earlier split too"),
        (lambda split: split["test"].append(["./0/1.png", 0, "cat"]), "0/1.png, are in an earlier split too"),
        (lambda split: split.update(train=split["train"][:8]), "fewer than two classes"),
        (lambda split: split.update(val=split["val"][:6]), "both a base and a new class"),
    ],
)
def test_a_faulty_split_file_is_refused_with_the_cause(images_copy, look, change, message):
    edit_split(images_copy, change)
    with pytest.raises(InputError, match=message):
        look(images_copy).accepted(Observer().note)


def test_folders_that_are_not_data_are_refused_with_the_cause(images_copy, look):
    with pytest.raises(InputError, match="Did you mean 'digits'"):
        load_dataset("digit")
    shutil.copytree(images_copy / "images", images_copy / "backup")
    with pytest.raises(InputError, match="are in both"):
        load_dataset(str(images_copy))
    shutil.rmtree(images_copy / "images")
    shutil.rmtree(images_copy / "backup")
    with pytest.raises(InputError, match=r"None of the images can be read, starting with .*copy/0/14\.png"):
        look(images_copy).accepted(Observer().note)
