"""Users' folders: how they are listed, cut, named and checked."""

import os
import shutil
from collections import Counter
from contextlib import contextmanager

import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from pretune.data.dataset import SPLITS, Example
from pretune.data.draw import cut_off
from pretune.data.sources import load_dataset
from pretune.errors import InputError
from pretune.observer import Observer


def names(check, split):
    return [picture.example.name for picture in getattr(check.selection, split)]


def sizes(dataset):
    return tuple(len(getattr(dataset, split)) for split in SPLITS)


def test_class_folders_are_cut_50_20_30_and_the_cut_never_changes(folders, look):
    found = look(folders, shots="all")
    assert (found.selection.classes.base, found.selection.classes.new) == (["cat", "dog"], ["owl", "red_fox"])
    assert sizes(found.selection) == (20, 8, 12)
    assert (found.errors, found.warnings) == ([], [])
    # Stored searches and their test scores rest on this.
    assert names(found, "test")[:3] == ["cat/2.png", "cat/7.png", "cat/8.png"]


def test_the_cut_depends_on_neither_the_listing_order_nor_the_place_nor_the_seed(folders, look, monkeypatch, tmp_path):
    first, scandir = look(folders), os.scandir

    @contextmanager
    def backwards(path):
        with scandir(path) as entries:
            yield reversed(list(entries))

    moved = shutil.move(folders, tmp_path / "moved")
    monkeypatch.setattr(os, "scandir", backwards)
    second = look(moved, seed=7)
    assert all(names(first, split) == names(second, split) for split in SPLITS)
    assert first.selection.fingerprint() == second.selection.fingerprint()


@given(st.integers(0, 400), st.sampled_from([["val", "test"], ["val"], ["test"], []]))
def test_a_cut_loses_nothing_and_gives_every_split_an_image_while_they_last(count, splits):
    examples = [Example(f"a/{index}.jpg", 0, b"") for index in range(count)]
    parts = cut_off(examples, splits)
    assert Counter(each for part in parts.values() for each in part) == Counter(examples)
    assert all(parts[split] for split in ["train", *splits][:count])


@pytest.mark.parametrize(
    ("present", "expected"),
    [
        (["train", "val", "test"], (20, 20, 20)),
        (["Train", "VALIDATION", "Test"], (20, 20, 20)),
        (["train", "valid"], (14, 20, 6)),
        (["Training", "Testing"], (16, 4, 20)),
        (["training_set", "test_set"], (16, 4, 20)),
        (["TRAIN"], (10, 4, 6)),
    ],
)
def test_split_folders_are_kept_and_missing_ones_are_cut_from_train(tmp_path, present, expected):
    for name in present:
        tiny.write_folders(tmp_path / name, {"cat": 10, "dog": 10}, prefix=name)
    dataset = load_dataset(str(tmp_path))
    assert (dataset.classes, sizes(dataset), dataset.warnings) == (["cat", "dog"], expected, [])
    assert all(each.name.startswith(present[0]) for each in dataset.train)


def test_unlabelled_test_images_are_ignored_with_a_warning(tmp_path):
    tiny.write_folders(tmp_path / "train", {"cat": 10, "dog": 10})
    tiny.write_picture(tmp_path / "test/1.png")
    dataset = load_dataset(str(tmp_path))
    assert (sizes(dataset), dataset.warnings) == (
        (10, 4, 6),
        ["Images that lie in no class folder are ignored: test/1.png."],
    )


def test_splits_under_unknown_names_are_pointed_out(tmp_path):
    for name in ("learn", "holdout"):
        tiny.write_folders(tmp_path / name, {"cat": 3, "dog": 3})
    assert "each holds the folders cat, dog" in load_dataset(str(tmp_path)).warnings[0]


def test_a_train_may_be_a_vehicle(tmp_path):
    assert load_dataset(str(tiny.write_folders(tmp_path, {"bus": 3, "train": 3}))).classes == ["bus", "train"]


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        (["train/a", "val/a", "valid/a"], "both 'val' and 'valid'"),
        (["train/steam", "train/diesel", "bus"], "could be a split, or a class like bus"),
        (["train", "test"], "holds no class folders"),
        (["cat"], "only one class, 'cat'"),
        (["."], "no class folder with images"),
    ],
)
def test_an_unclear_layout_is_refused_with_the_cause(tmp_path, layout, message):
    with pytest.raises(InputError, match=message):
        load_dataset(str(tiny.write_folders(tmp_path, dict.fromkeys(layout, 3))))


def test_clutter_wrappers_and_link_loops_change_nothing(folders, look, tmp_path):
    clean = look(folders)
    for junk in ("__MACOSX/cat/1.png", ".git/a/1.png", "cat/._1.png", "cat/.DS_Store", "cat/Thumbs.db", "README.md"):
        (folders / junk).parent.mkdir(parents=True, exist_ok=True)
        (folders / junk).write_text("junk")
    (folders / "cat/up").symlink_to(folders)
    (tmp_path / "__MACOSX").mkdir()
    found = look(tmp_path)
    assert (found.selection.fingerprint(), found.warnings) == (clean.selection.fingerprint(), clean.warnings)


def test_what_is_ignored_is_pointed_out(folders):
    (folders / "cat/IMG_1.CR2").write_text("")
    (folders / "emu").mkdir()
    tiny.write_picture(folders / "dog/puppies/A.JPG")
    tiny.write_picture(folders / "dog" / os.fsdecode(b"caf\xe9.png"))
    dataset = load_dataset(str(folders))
    assert sum(sizes(dataset)) == 42
    assert "without images are ignored: emu." in dataset.warnings[0]
    assert "(.cr2: 1), such as cat/IMG_1.CR2" in dataset.warnings[1]


def test_numbers_sort_as_numbers_and_accents_are_composed(tmp_path):
    numbered = tiny.write_folders(tmp_path / "numbered", {"10": 3, "2": 3, "007": 3})
    accented = tiny.write_folders(tmp_path / "accented", {"cafe\u0301": 3, "tea": 3})
    assert load_dataset(str(numbered)).classes == ["2", "007", "10"]
    assert load_dataset(str(accented)).classes == ["caf\u00e9", "tea"]


@pytest.mark.parametrize("near_copies", [True, False])
def test_no_picture_sits_in_two_splits_under_another_name_or_format(folders, look, near_copies):
    for file in sorted(folders.glob("*/*.png")):
        shutil.copy(file, file.with_name(f"copy of {file.name}"))
        Image.open(file).save(file.with_suffix(".bmp"))
    test_sets = []
    for settings in ({"shots": "all"}, {"shots": 2, "val_shots": 2, "seed": 5}):
        found = look(folders, near_copies=near_copies, **settings)
        seen = [{Image.open(folders / name).tobytes() for name in names(found, split)} for split in SPLITS]
        assert len(set.union(*seen)) == sum(map(len, seen))
        assert any("in two splits, and kept only in the later one" in each for each in found.warnings) != near_copies
        test_sets.append(names(found, "test"))
    assert test_sets[0] == test_sets[1]


def test_a_picture_in_two_classes_gets_a_warning(folders, look):
    shutil.copy(folders / "cat/0.png", folders / "dog/0.png")
    assert any("in two classes: 1" in warning for warning in look(folders).warnings)


def test_without_the_search_for_near_copies_only_the_images_used_are_read(folders, look, monkeypatch):
    read, original = [], Example.read
    monkeypatch.setattr(Example, "read", lambda example: read.append(example.name) or original(example))
    found = look(folders, shots=2, val_shots=1, test_shots=1, near_copies=False)
    assert sorted(read) == sorted(name for split in SPLITS for name in names(found, split))
    assert len(read) == 4 * 4


def test_broken_images_are_all_named_or_left_out_replaced_and_counted(folders, look):
    clean = look(folders, shots=3)
    cut, text, empty, gone = names(clean, "train")[0], *names(clean, "val")[:2], names(clean, "test")[-1]
    (folders / cut).write_bytes((folders / cut).read_bytes()[:300])
    (folders / text).write_text("<html>")
    (folders / empty).write_bytes(b"")
    (folders / gone).unlink()
    (folders / gone).symlink_to("nowhere")
    with pytest.raises(InputError, match="skip_broken=true") as refusal:
        look(folders, shots=3).accepted(Observer().note)
    for name, cause in {cut: "trunc", text: "not an image", empty: "an empty file", gone: "No such file"}.items():
        assert any(f"{name}: " in line and cause in line for line in str(refusal.value).splitlines())

    found = look(folders, shots=3, skip_broken=True)
    assert (found.errors, found.selection.skipped, sizes(found.selection)) == ([], 4, (12, 6, 11))
    assert set(names(clean, "train")) - set(names(found, "train")) == {cut}
    assert found.warnings[0].startswith("Broken images left out: 4.")


def test_short_classes_and_a_half_of_one_class_get_warnings_and_no_error(tmp_path, look):
    found = look(tiny.write_folders(tmp_path, {"cat": 40, "dog": 1, "owl": 5}))
    assert found.errors == []
    assert found.warnings[:2] == [
        "Classes with fewer than 16 shots: dog (1).",
        "Classes with no validation image: dog.",
    ]
    assert found.warnings[-1].startswith("The new half has one class")


def test_training_on_half_the_classes_is_pointed_out_unless_it_was_asked_for(folders, look):
    assert "Only 2 of the 4 classes are trained on" in look(folders).notes[0]
    assert look(folders, base_classes="half").notes == look("digits").notes == []


def test_classes_are_renamed_and_the_base_half_is_chosen_by_either_name(folders, look):
    found = look(folders, class_names="{owl: barn owl, cat: no}", base_classes="[red fox, barn owl, dog]")
    classes = found.selection.classes
    assert (classes.base, classes.new) == (["dog", "barn owl", "red_fox"], ["no"])
    placed = {(each.example.name.split("/")[0], each.example.label) for each in found.selection.test}
    assert placed == {("dog", 0), ("owl", 1), ("red_fox", 2), ("cat", 3)}
    assert names(found, "train") == names(look(folders), "train")
    assert look(folders, base_classes="All").selection.classes.new == []
    larger = dict.fromkeys(["cat", "dog", "owl", "red_fox", "yak"], "animal")
    assert "'animal' = 'animal'" in look(folders, class_names=larger).warnings[-1]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"class_names": {"cta": "kitten"}}, "class_names: there is no class 'cta'. Did you mean 'cat'"),
        ({"base_classes": ["cat", "dogg"]}, "base_classes: there is no class 'dogg'. Did you mean 'dog'"),
        ({"base_classes": "cat,dog"}, "Write a list in brackets"),
        ({"base_classes": []}, "the list is empty"),
        ({"class_names": "{cat: [a, b]}"}, "the name of 'cat' must be text"),
        ({"class_names": ["a", "b"]}, "must be a map"),
    ],
)
def test_faulty_class_settings_are_refused_with_the_cause(folders, look, settings, message):
    with pytest.raises(InputError, match=message):
        look(folders, **settings)


def test_with_a_backbone_its_tokenizer_judges_the_names(folders, look, clip_name, siglip_name):
    alike = look(folders, backbone=siglip_name, class_names={"cat": "dog!", "owl": "\u732b"})
    assert "'dog!' = 'dog'" in alike.warnings[-2]
    assert "cannot spell all of '\u732b'" in alike.warnings[-1]
    assert (
        "very owl: 46 tokens" in look(folders, backbone=clip_name, class_names={"owl": "very " * 40 + "owl"}).errors[0]
    )


def test_a_backbone_that_cannot_be_loaded_is_one_problem_among_the_others(folders, look, tmp_path):
    found = look(folders, backbone=f"local-dir:{tmp_path}")
    assert ("could not be loaded" in found.errors[0], len(found.selection.test)) == (True, 12)
