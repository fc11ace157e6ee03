"""What is no class and no photo: unlabelled images, masks and stray folders. Nothing is left out in silence."""

import json
import shutil
from types import SimpleNamespace

import pytest
import tiny
from label_files import CLASSES, LABELS, PHOTOS, advised, examples, ids_in, labels_of, lay_out, put, put_table, read
from PIL import Image, ImageDraw

from pretune.errors import InputError
from pretune.inference.assessment import match_classes

STRAYS = [{"id": f"x0{n}", "n": n, "day": 0} for n in range(4)]


def with_strays(label):
    return [*PHOTOS, *(stray | {"label": label} for stray in STRAYS)]


@pytest.mark.parametrize("name", ["no_label", "Unlabeled", "_unlabelled_", "not labelled", "unsorted", "NaN", "None"])
@pytest.mark.parametrize("place", ["{label}/{id}.jpg", "train/{label}/{id}.jpg"])
def test_a_folder_for_no_label_is_no_class_unless_it_is_named(tmp_path, look, name, place):
    dataset = read(lay_out(tmp_path, place, with_strays(name)))
    assert (labels_of(dataset), dataset.unlabelled) == (LABELS, 4)
    [naming] = advised(dataset.warnings[0])
    for setting in (naming, f"base_classes=[ant, '{name}']", "literal=true"):
        kept = read(tmp_path, setting)
        assert (kept.classes, kept.unlabelled, kept.warnings) == (sorted([*CLASSES, name]), 0, [])
    assert name in look(tmp_path, class_names=naming.partition("=")[2]).selection.classes.names


@pytest.mark.parametrize("cell", ["NA", "n/a", "nan", "<NA>", "NULL", "None", "#N/A", "?", "-", "\\N", "no label"])
def test_a_cell_for_no_label_is_no_class_unless_it_is_named(tmp_path, cell):
    photos = with_strays(cell)
    table = put_table(lay_out(tmp_path, "{id}.jpg", photos) / "t.csv", "file,species", "{id}.jpg,{label}", photos)
    dataset = read(table)
    assert (labels_of(dataset), dataset.unlabelled) == (LABELS, 4)
    assert "(4, from line 20)" in dataset.warnings[0]
    assert read(table, *advised(dataset.warnings[0])).classes == sorted([*CLASSES, cell])


@pytest.mark.parametrize("cell", ["", "[]", "{}"])
@pytest.mark.parametrize("header", ["path,label", "foto,art", ""])
def test_an_empty_label_is_unlabelled_even_on_the_first_row(tmp_path, header, cell):
    photos = with_strays(cell)[::-1]
    dataset = read(put_table(lay_out(tmp_path, "{id}.jpg", photos) / "t.csv", header, "{id}.jpg,{label}", photos))
    assert (labels_of(dataset), dataset.unlabelled) == (LABELS, 4)


@pytest.mark.parametrize(("code", "name"), [("", ""), ("NA", "NA"), ("-1", ""), ("3", "unlabeled")])
def test_numbers_keep_their_names_beside_unlabelled_rows(tmp_path, code, name):
    photos = [photo | {"code": photo.get("code", code)} for photo in with_strays(name)]
    table = put_table(lay_out(tmp_path, "{id}.jpg", photos) / "t.csv", "id,label,name", "{id},{code},{label}", photos)
    dataset = read(table)
    assert (labels_of(dataset), dataset.unlabelled) == (LABELS, 4)


@pytest.mark.parametrize("stray", ["1,0,0,0", "0,0,0,0", "NA,NA,NA,NA"])
def test_a_one_hot_row_may_have_no_label(tmp_path, stray):
    def row(photo):
        ones = ",".join(str(int(photo["label"] == name)) for name in ["Unlabeled", *CLASSES])
        return f"{photo['id']}.jpg,{ones if photo['label'] else stray}"

    photos = with_strays("")
    put_table(
        lay_out(tmp_path, "{id}.jpg", photos) / "_classes.csv", "filename,Unlabeled,ant,bee,sea gull", row, photos
    )
    dataset = read(tmp_path)
    assert (labels_of(dataset), dataset.unlabelled, len(dataset.warnings)) == (LABELS, 4, 1)


@pytest.mark.parametrize(
    ("classes", "is_doubted"),
    [
        (["background", "empty", "other"], False),
        (["+", "-", "7"], False),
        (["-1", "1"], False),
        (["-1", "0", "1"], True),
        (["none", "paper", "rock"], True),
        (["Mild", "None", "Severe"], True),
        (["Fe", "K", "Na"], True),
        (["cat", "dog", "unknown"], True),
        (["Not set", "cat", "dog"], True),
        (["-999", "0", "1"], True),
    ],
)
def test_real_classes_that_sound_like_no_label_stay(tmp_path, classes, is_doubted):
    dataset = read(lay_out(tmp_path, "{label}/1.jpg", [{"label": name} for name in classes]))
    assert (dataset.classes, len(dataset.warnings)) == (classes, is_doubted)
    assert read(tmp_path, *advised(" ".join(dataset.warnings))).warnings == []


def test_labelled_and_unlabelled_may_be_the_top_folders(tmp_path):
    dataset = read(lay_out(lay_out(tmp_path, "labeled/{label}/{id}.jpg"), "unlabeled/{id}.jpg", STRAYS))
    assert (labels_of(dataset), dataset.unlabelled) == (LABELS, 4)


@pytest.mark.parametrize("place", ["no_label/{id}.jpg", "seg_pred/{id}.jpg", "test/{id}.jpg", "test/images/{id}.jpg"])
def test_unlabelled_images_beside_the_training_split_are_counted(tmp_path, place):
    lay_out(lay_out(tmp_path, "train/{label}/{id}.jpg"), place, STRAYS)
    dataset = read(tmp_path, *(["layout=splits"] if "pred" in place else []))
    assert (labels_of(dataset), dataset.unlabelled) == (LABELS, 4)


def test_pretune_data_counts_the_unlabelled_and_exits_with_2_on_errors(folders, cli):
    (folders / "owl").rename(folders / "no_label")
    assert "Unlabelled images, which are left out: 10." in cli("data", folders).stdout
    for file in folders.glob("cat/*"):
        file.write_text("broken")
    assert "Error: These images cannot be read" in cli("data", folders, status=2).stdout
    shown = json.loads(cli("data", folders, "--json", status=2).stdout)
    assert (shown["unlabelled"], shown["problems"][0][:27]) == (10, "These images cannot be read")


def test_0_and_0_point_0_are_one_class_within_a_table_and_across_tables(tmp_path):
    lay_out(tmp_path, "{id}.jpg")
    mixed = put_table(
        tmp_path / "all.csv", "id,label,name", lambda each: "{id},{code}{0},{label}".format(".0" * each["day"], **each)
    )
    assert (read(mixed).classes, labels_of(read(mixed))) == (["0", "1", "2"], LABELS)
    assert read(mixed, "class_names={0.0: ant}").classes == ["0.0", "1", "2"]
    assert len(read(mixed, "literal=true").classes) == 6
    mixed.unlink()
    floats = put_table(tmp_path / "train.csv", "id,label", "{id},{code}.0", [each for each in PHOTOS if each["n"]])
    put_table(tmp_path / "test.csv", "id,label", "{id},{code}", [each for each in PHOTOS if not each["n"]])
    dataset = read(tmp_path)
    assert (dataset.classes, ids_in(dataset, "test"), dataset.warnings) == (["0", "1", "2"], ["p00", "p10", "p20"], [])
    assert read(floats).classes == ["0.0", "1.0", "2.0"]
    assert read(floats, "class_names={0: ant, 1: bee, 2: gull}").classes == ["0", "1", "2"]


def test_a_prompt_knows_its_numbers_in_either_spelling(tmp_path):
    dataset = read(put_table(lay_out(tmp_path, "{id}.jpg") / "t.csv", "id,label", "{id},{code}.0"))
    prompt = SimpleNamespace(labels=["0", "1", "2"], names=CLASSES, classes={"base": CLASSES[:2]})
    _, classes = match_classes(prompt, dataset, {})
    assert (classes.base, classes.new) == (CLASSES[:2], CLASSES[2:])


def draw_photos(folder, place, photos=PHOTOS):
    for photo in photos:
        tiny.write_picture(folder / place.format(**photo))
    return folder


def draw_masks(folder, place):
    for photo in PHOTOS:
        mask = Image.new("L", (64, 64))
        ImageDraw.Draw(mask).ellipse([5 + photo["n"], 9, 40, 50], fill=255)
        mask.save(put(folder / place.format(**photo)))
    return folder


@pytest.mark.parametrize(
    ("photo", "mask"),
    [
        ("{label}/{id}.png", "{label}/{id}_mask.png"),
        ("{label}/{id}.png", "{label}/{id}_mask_1.png"),
        ("{label}/{id}.jpg", "{label}/{id}-Segmentation.jpg"),
        ("{label}/img_{id}.jpg", "{label}/gt_{id}.bmp"),
        ("{label}/{id}.jpg", "{label}/{id}.png"),
        ("{label}/{id}.bmp", "{label}/{id}_anno.bmp"),
        ("{label}/{id}.jpg", "{label}/{id}_1stHO.png"),
        ("{label}/{id}.jpg", "{label}/{id}_seg_map.png"),
        ("{label}/images/{id}.png", "{label}/masks/{id}.png"),
        ("{label}/images/{id}.png", "{label}/GroundTruth/m{n}.png"),
        ("{split}/{label}/{id}.jpg", "{split}/{label}/mask/{id}.png"),
        ("{label}/{id}.jpg", "masks/{id}.png"),
        ("{label}/{id}.jpg", "{label} GT/{id}.png"),
        ("images/{label}/{id}.jpg", "masks/{label}/{id}.png"),
        ("{split}/images/{label}/{id}.jpg", "{split}/masks/{label}/{id}.png"),
    ],
)
def test_masks_are_left_out_with_a_note(tmp_path, photo, mask):
    dataset = read(draw_masks(draw_photos(tmp_path, photo), mask))
    assert {each.location for each in examples(dataset)} == {str(tmp_path / photo.format(**each)) for each in PHOTOS}
    assert (labels_of(dataset), dataset.warnings, dataset.unlabelled) == (LABELS, [], 0)
    assert len(examples(read(tmp_path, *advised(dataset.notes[0])))) == 2 * len(PHOTOS)


def test_masks_stay_out_under_the_layout_that_a_warning_advises(tmp_path):
    draw_masks(draw_photos(tmp_path, "day{day}/{label}/{id}.jpg"), "day{day}/{label}/{id}_mask.png")
    assert labels_of(read(tmp_path, advised(read(tmp_path).warnings[0])[0])) == LABELS


@pytest.mark.parametrize(("header", "row"), [("id,label", "{id}"), ("a_file,mask_file,label", "{id}.jpg,{id}.png")])
def test_a_table_means_the_photo_and_not_its_mask(tmp_path, header, row):
    draw_masks(draw_photos(tmp_path, "photos/{id}.jpg"), "masks/{id}.png")
    put_table(tmp_path / "t.csv", header, row + ",{label}")
    dataset = read(tmp_path, "layout=table")
    assert (labels_of(dataset), dataset.warnings, dataset.unlabelled) == (LABELS, [], 0)
    assert all(each.name.startswith("photos/") for each in examples(dataset))


@pytest.mark.parametrize(
    "places",
    [
        ["mask/{id}.png", "no_mask/{id}.png"],
        ["with_mask/{id}_mask.jpg", "with_mask/{id}.jpg", "without_mask/{id}.jpg"],
        ["face/{id}.jpg", "face_mask/{id}.png"],
        ["gloves/{id}.jpg", "helmets/{id}.jpg", "face masks/{id}.png"],
        ["cat/{id}.jpg", "cat/{id}.png", "dog/{id}.jpg"],
    ],
)
def test_photos_of_masks_and_copies_in_another_format_stay(tmp_path, places):
    for place in places:
        draw_photos(tmp_path, place)
    dataset = read(tmp_path)
    assert (len(examples(dataset)), dataset.notes, dataset.warnings) == (len(places) * len(PHOTOS), [], [])


def test_among_drawings_a_mask_is_a_class(tmp_path):
    assert read(draw_masks(draw_masks(tmp_path, "mask/{id}.png"), "moon/{id}.png")).classes == ["mask", "moon"]


def test_photos_that_are_named_like_masks_get_a_warning(tmp_path):
    dataset = read(draw_photos(draw_photos(tmp_path, "{label}/{id}.jpg"), "{label}/{id}_mask.jpg"))
    assert "named like masks" in dataset.warnings[0]
    confirmed = read(tmp_path, *advised(dataset.warnings[0]))
    assert (examples(confirmed), confirmed.warnings) == (examples(dataset), [])


@pytest.mark.parametrize("place", ["{label[0]}/{label}/{id}.jpg", "{split}/{label[0]}/{label}/{id}.jpg"])
def test_folders_of_initials_only_hold_the_classes(tmp_path, place):
    dataset = read(lay_out(tmp_path, place))
    assert (labels_of(dataset), dataset.warnings) == (LABELS, [])
    assert read(tmp_path, *advised(dataset.notes[0])).classes == ["a", "b", "s"]


def test_letters_that_may_be_classes_get_a_warning_only_if_they_hold_folders(tmp_path):
    assert read(lay_out(tmp_path / "signs", "{label[0]}/{id}.jpg")).warnings == []
    bins = lay_out(
        tmp_path / "bins", "{bin}/{label}/{id}.jpg", [each | {"bin": "XYY"[each["code"]]} for each in PHOTOS]
    )
    dataset = read(bins)
    assert dataset.classes == ["X", "Y"]
    assert labels_of(read(bins, advised(dataset.warnings[0])[0])) == LABELS


@pytest.mark.parametrize("copy", ["insects/{label}", "more/insects/{label}", "all"])
def test_a_folder_that_holds_the_other_classes_again_is_no_class(tmp_path, copy):
    dataset = read(lay_out(lay_out(tmp_path, "{label}/{id}.jpg"), copy + "/{id}.jpg"))
    assert labels_of(dataset) == LABELS
    assert "holds the classes ant, bee, sea gull again" in dataset.warnings[0]
    assert len(read(tmp_path, *advised(dataset.warnings[0])).classes) == 4


def test_a_test_folder_may_lie_beside_the_training_classes(tmp_path):
    lay_out(tmp_path, "{label}/{id}.jpg", [photo for photo in PHOTOS if photo["n"]])
    dataset = read(lay_out(tmp_path, "test/{label}/{id}.jpg", [photo for photo in PHOTOS if not photo["n"]]))
    assert (labels_of(dataset), ids_in(dataset, "test"), dataset.warnings) == (LABELS, ["p00", "p10", "p20"], [])


def test_batches_inside_splits_are_pointed_out(tmp_path):
    lay_out(lay_out(tmp_path, "train/day{day}/{label}/{id}.jpg"), "test/day{day}/{label}/t{id}.jpg")
    assert "each holds the folders ant, bee, sea gull" in read(tmp_path).warnings[0]


@pytest.mark.parametrize(
    ("name", "text", "reason"),
    [
        ("labels.csv", "path,label\ngone/1.jpg,cat\ngone/2.jpg,dog", "are missing, such as gone/1.jpg"),
        ("prices.csv", "year,price\n2020,4\n2021,5", "no column that is plainly the path"),
        ("classes.txt", "ant\nbee", "no header"),
        ("info.json", "[1]", "must hold a record for each image"),
        ("annotations.xml", "<a>", "cannot be read"),
        ("labels.xlsx", "", "is a spreadsheet"),
        ("train/labels.parquet", "", "does not know its format"),
        ("sample_submission.csv", "", "a competition's answers"),
        ("docs/old/labels.csv", "", "give it as the data"),
    ],
)
@pytest.mark.parametrize("has_table", [False, True])
def test_every_label_file_that_is_not_used_is_named_with_the_reason(tmp_path, name, text, reason, has_table):
    data = lay_out(tmp_path / "archive", "train/{id}.jpg" if has_table else "train/{label}/{id}.jpg")
    if has_table:
        put_table(data / "all.csv", "id,label", "{id},{label}")
    put(data / "README.txt", "Insects")
    assert read(tmp_path).warnings == []
    put(data / name, text)
    dataset = read(tmp_path)
    assert labels_of(dataset) == LABELS
    assert any(f"{name} is not read" in warning and reason in warning for warning in dataset.warnings)


def test_data_that_cannot_be_read_names_its_label_files(tmp_path):
    put(lay_out(lay_out(tmp_path, "images/{id}.jpg"), "labels/{id}.txt") / "truth.xlsx")
    lay_out(tmp_path, "labels/{id}x.txt")
    with pytest.raises(InputError, match=r"(?s)only one class.*truth.xlsx is not read.*not read: labels/p00.txt"):
        read(tmp_path)


def test_images_that_no_table_lists_are_counted_and_their_folders_named(tmp_path):
    lay_out(lay_out(tmp_path, "images/{id}.jpg"), "later/{id}.jpg", STRAYS)
    put_table(tmp_path / "metadata.csv", "path,label", str(tmp_path) + "/images/{id}.jpg,{label}")
    dataset = read(tmp_path)
    assert (labels_of(dataset), dataset.unlabelled) == (LABELS, 4)
    assert dataset.warnings[0].endswith("They are in later (4).")


def test_a_table_of_only_some_of_the_folders_images_is_pointed_out(tmp_path):
    put_table(lay_out(tmp_path, "{label}/{id}.jpg") / "clean.csv", "id,label", "{id},{label}", PHOTOS[1:])
    [warning] = read(tmp_path).warnings
    assert "only 17 of their 18 images" in warning
    assert [*labels_of(read(tmp_path, *advised(warning))).keys() ^ LABELS.keys()] == ["p00"]


def test_a_plain_table_comes_before_an_export_which_is_named(tmp_path):
    put_table(lay_out(tmp_path, "{id}.jpg") / "labels.csv", "id,label", "{id},{label}")
    put(tmp_path / "export.json", json.dumps({f"{id_}.jpg": "ant" for id_ in LABELS}))
    dataset = read(tmp_path)
    assert labels_of(dataset) == LABELS
    assert dataset.warnings[0].startswith("export.json is not read. Its images are in labels.csv too")


def test_a_table_beside_a_split_file_is_named(images, tmp_path):
    put(shutil.copytree(images, tmp_path / "copy") / "labels.csv")
    assert "these are not read: labels.csv" in read(tmp_path / "copy").warnings[0]


def test_what_pretune_wrote_into_the_datas_folder_gives_no_labels(tmp_path):
    put_table(lay_out(tmp_path, "{id}.jpg") / "labels.csv", "path,label", "{id}.jpg,{label}")
    put(tmp_path / "suspected-labels.csv", "Image,Label,Likelier,select_on\np00.jpg,bee,ant,cross_validation\n")
    put(tmp_path / "runs/first/search.json")
    put(tmp_path / "runs/first/baselines/0000/record.json")
    dataset = read(tmp_path)
    assert labels_of(dataset) == LABELS
    assert dataset.warnings == ["suspected-labels.csv is not read. It is a table of pretune's report."]


def test_tables_inside_the_folders_that_pass_for_classes_are_named_as_tables(tmp_path):
    for site in ("north", "south"):
        put_table(lay_out(tmp_path / site, "{id}.jpg") / "labels.csv", "path,label", "{id}.jpg,{label}")
    reason = "is not read. No table is looked for there. If it has the labels, give it as the data."
    assert read(tmp_path).warnings == [f"north/labels.csv {reason}", f"south/labels.csv {reason}"]


def test_each_suffix_is_judged_by_its_own_images(tmp_path):
    draw_photos(draw_photos(tmp_path, "{label}/{id}.png"), "{label}/{id}_flipped.png")
    names = [each.name for each in examples(read(draw_masks(tmp_path, "{label}/{id}_roi.png")))]
    assert (len(names), any("roi" in name for name in names)) == (2 * len(PHOTOS), False)


@pytest.mark.parametrize("cell", ["(none)", "<NULL>", "__none__", "unlabled", "label_nan"])
def test_no_label_may_be_bracketed_or_misspelt(tmp_path, cell):
    photos = with_strays(cell)
    dataset = read(put_table(lay_out(tmp_path, "{id}.jpg", photos) / "t.csv", "id,label", "{id},{label}", photos))
    assert (labels_of(dataset), dataset.unlabelled) == (LABELS, 4)
