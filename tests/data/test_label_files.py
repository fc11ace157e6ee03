"""Label files as annotation tools, pandas and R export them: their shapes, paths, splits and rival columns."""

import csv
import io
import json
from unicodedata import normalize
from urllib.parse import quote

import pandas as pd
import pytest
from label_files import (
    CLASSES,
    LABELS,
    PHOTOS,
    advised,
    has_the_given_splits,
    ids_in,
    labels_of,
    lay_out,
    put,
    put_table,
    read,
)

from pretune.errors import InputError

FRAME = pd.DataFrame({"file": [f"{each}.jpg" for each in LABELS], "species": [*LABELS.values()]})


def lines(record):
    return "\n".join(json.dumps(record(photo)) for photo in PHOTOS)


def quoted(header, row):
    csv.writer(file := io.StringIO()).writerows([header, *map(row, PHOTOS)])
    return file.getvalue()


def answer(label):
    return [{"id": 1, "result": [{"from_name": "choice", "type": "choices", "value": {"choices": [label]}}]}]


def tagged(photo):
    return f'<image id="{photo["n"]}" name="{photo["id"]}.jpg" width="9"><tag label="{photo["label"]}"/></image>'


DOCUMENTS = {
    "map.json": json.dumps({f"{id_}.jpg": label for id_, label in LABELS.items()}, indent=1),
    "ids_to_lists.json": json.dumps({id_: [label] for id_, label in LABELS.items()}),
    "by_class.json": json.dumps({name: [id_ for id_ in LABELS if LABELS[id_] == name] for name in CLASSES}),
    "pairs.json": json.dumps({"labels": [[f"images/{id_}.jpg", label] for id_, label in LABELS.items()]}),
    "numbered.json": json.dumps({"classes": CLASSES, "labels": {each["id"]: each["code"] for each in PHOTOS}}),
    "as_text.json": json.dumps({"classes": CLASSES, "labels": {each["id"]: f"{each['code']}.0" for each in PHOTOS}}),
    "scored.json": json.dumps(
        {"classes": CLASSES, "labels": {each["id"]: {"label": each["code"], "confidence": 1} for each in PHOTOS}}
    ),
    "joined.json": json.dumps(
        {
            "images": [{"id": each["id"][1:], "file_name": f"{each['id']}.jpg", "width": each["n"]} for each in PHOTOS],
            "annotations": [{"image_id": each["id"][1:], "category_id": each["code"] + 1} for each in PHOTOS],
            "categories": [{"id": code + 1, "name": name} for code, name in enumerate(CLASSES)],
        }
    ),
    "project.json": json.dumps(
        {
            "settings": {"ui": {"zoom": 1}, "core": {"buffer": 18}},
            "metadata": {
                f"{id_}.jpg9": {"filename": f"{id_}.jpg", "size": 9, "regions": [], "file_attributes": {"bug": label}}
                for id_, label in LABELS.items()
            },
            "order": [f"{id_}.jpg9" for id_ in LABELS],
        }
    ),
    "tasks.json": json.dumps(
        [
            {
                "id": at,
                "annotations": answer(label) * 2,
                "predictions": answer(CLASSES[at % 2]),
                "file_upload": f"0a1b2c3d-{id_}.jpg",
                "data": {"image": f"/data/upload/1/0a1b2c3d-{id_}.jpg"},
            }
            for at, (id_, label) in enumerate(LABELS.items())
        ]
    ),
    "output.manifest": lines(
        lambda each: {
            "source-ref": f"s3://bucket/{each['id']}.jpg",
            "job": each["code"],
            "job-metadata": {"class-name": each["label"], "confidence": each["day"], "type": "image"},
        }
    ),
    "import.jsonl": lines(
        lambda each: {"uri": f"gs://b/{each['id']}.jpg", "annotation": {"displayName": each["label"], "run": each["n"]}}
    ),
    "tags.xml": f"<annotations><version>1</version><meta><id>7</id></meta>{''.join(map(tagged, PHOTOS))}</annotations>",
    "records.csv": quoted(
        ["filename", "file_attributes", "region_count", "region_id", "region_attributes"],
        lambda each: [f"{each['id']}.jpg", json.dumps({"bug": each["label"]}), 0, 0, "{}"],
    ),
    "ticked.csv": quoted(
        ["filename", "file_attributes"], lambda each: [each["id"], json.dumps({"bug": {each["label"]: True}})]
    ),
    "by_id.csv": quoted(
        ["label", "subject"], lambda each: [each["label"], json.dumps({each["id"][1:]: {"file": f"{each['id']}.jpg"}})]
    ),
    "python.csv": quoted(["image", "label"], lambda each: [each["id"], {"name": each["label"], "sure": each["day"]}]),
    **{f"pandas_{way}.json": FRAME.to_json(orient=way) for way in ("columns", "index", "split", "table", "values")},
    "lists.json": json.dumps(FRAME.to_dict("list")),
}


@pytest.mark.parametrize("name", DOCUMENTS)
def test_labels_are_found_inside_a_document(tmp_path, name):
    file = put(lay_out(tmp_path, "images/{id}.jpg") / name, DOCUMENTS[name])
    for data in (file, tmp_path):
        dataset = read(data)
        assert (labels_of(dataset), dataset.warnings) == (LABELS, [])


def test_a_document_may_give_the_splits(tmp_path):
    def record(photo):
        category = {"train": "training", "val": "validation", "test": "testing"}[photo["split"]]
        return {"path": f"{photo['id']}.jpg", "category": category, "label": {"type": "label", "label": photo["label"]}}

    put(lay_out(tmp_path, "{id}.jpg") / "info.labels", json.dumps({"version": 1, "files": [*map(record, PHOTOS)]}))
    by_split = {}
    for photo in PHOTOS:
        by_split.setdefault(photo["split"], []).append({"file": photo["id"], "label": photo["label"]})
    for dataset in (read(tmp_path), read(put(tmp_path / "lists.json", json.dumps(by_split)))):
        assert labels_of(dataset) == LABELS
        assert has_the_given_splits(dataset)


@pytest.mark.parametrize("typed", ["attributes.bug", "bug"])
def test_one_of_several_values_in_a_record_can_be_named(tmp_path, typed):
    def row(photo):
        return [photo["id"], json.dumps({"bug": photo["label"], "light": ["sun", "shade"][photo["day"]]})]

    table = put(lay_out(tmp_path, "{id}.jpg") / "t.csv", quoted(["file", "attributes"], row))
    with pytest.raises(InputError) as refusal:
        read(table)
    assert advised(refusal.value) == ["columns.label=attributes.bug", "columns.label=attributes.light"]
    assert labels_of(read(table, f"columns.label={typed}")) == LABELS


def test_annotators_who_disagree_give_several_labels(tmp_path):
    tasks = json.loads(DOCUMENTS["tasks.json"])
    tasks[2]["annotations"] += answer("bee")
    with pytest.raises(InputError, match="record 3: it has several labels, ant, bee"):
        read(put(lay_out(tmp_path, "{id}.jpg") / "tasks.json", json.dumps(tasks)))


@pytest.mark.parametrize(
    "text", ["", "7", "{}", "[]", "[1, 2]", '{"a": {"b": []}}', '{"a": 1', "[" * 5000, '{"train": 3}', '{"a": null}']
)
def test_a_document_without_labels_is_refused_by_name(tmp_path, text):
    for name in ("other.json", "other.xml"):
        with pytest.raises(InputError, match=name):
            read(put(tmp_path / name, text))


SPELLINGS = {
    "composed": (lambda path: normalize("NFD", path), lambda path: normalize("NFC", path)),
    "decomposed": (lambda path: normalize("NFC", path), lambda path: normalize("NFD", path)),
    "encoded in the table": (str, quote),
    "encoded on the disk": (quote, str),
    "encoded slashes": (str, lambda path: quote(path, safe="")),
    "encoded backslashes": (str, lambda path: "/files/?d=" + quote(path.replace("/", "\\"))),
    "another case": (str, lambda path: path.replace(".jpg", ".JPG")),
}


@pytest.mark.parametrize("way", SPELLINGS)
@pytest.mark.parametrize("folders", [("images", "images"), ("images", "\u00e9t\u00e9 1"), ("\u00e9t\u00e9",) * 2])
def test_a_path_matches_however_it_is_spelt(tmp_path, way, folders):
    on_disk, written = SPELLINGS[way]
    starts = ["", "", "\u00e9 "] * 2
    paths = {each["id"]: f"{folders[each['day']]}/{starts[each['n']]}{each['id']}.jpg" for each in PHOTOS}
    for path in paths.values():
        put(tmp_path / on_disk(path))
    table = put_table(tmp_path / "t.csv", "path,label", lambda each: f"{written(paths[each['id']])},{each['label']}")
    assert labels_of(read(table)) == LABELS


def test_a_split_files_paths_match_in_another_unicode_form(tmp_path):
    lay_out(tmp_path, "photos/e\u0301{id}.jpg")
    splits = {}
    for photo in PHOTOS:
        splits.setdefault(photo["split"], []).append([f"\u00e9{photo['id']}.jpg", photo["code"], photo["label"]])
    assert labels_of(read(put(tmp_path / "split.json", json.dumps(splits)))) == LABELS


@pytest.mark.parametrize(
    ("place", "header", "row"),
    [
        (
            "site{day}/card/{code}{half}.jpg",
            "File,RelativePath,Dark,Species",
            "{code}{half}.jpg,site{day}\\card,no,{label}",
        ),
        ("site{day}/{code}{half}.jpg", "file,ort,label", "{code}{half}.jpg,site{day},{label}"),
        ("site{day}/c{code}/{half}.jpg", "site,camera,file,label", "site{day},c{code},{half}.jpg,{label}"),
        ("all/site{day}/{code}{half}.jpg", "dir,id,label", "D:\\all\\site{day}\\,{code}{half},{label}"),
    ],
)
def test_a_path_may_be_split_over_columns(tmp_path, place, header, row):
    photos = [photo | {"half": photo["n"] // 2} for photo in PHOTOS]
    table = put_table(lay_out(tmp_path, place, photos) / "t.csv", header, row, photos)
    for dataset in (read(table), read(tmp_path)):
        found = {each.location: dataset.classes[each.label] for each in (*dataset.train, *dataset.val, *dataset.test)}
        assert found == {str(tmp_path / place.format(**photo)): photo["label"] for photo in photos}


@pytest.mark.parametrize(
    ("name", "path"),
    [("sheets/t.csv", "images/{id}.jpg"), ("annotations/t.csv", "{id}.jpg"), ("meta/t.csv", "{id}")],
)
def test_paths_may_start_one_folder_above_the_table(tmp_path, monkeypatch, name, path):
    table = put_table(lay_out(tmp_path, "images/{id}.jpg") / name, "path,label", path + ",{label}")
    dataset = read(table)
    assert labels_of(dataset) == LABELS
    assert dataset.notes == ["The images of t.csv are found from the folder above it."]
    monkeypatch.chdir(table.parent)
    assert labels_of(read("t.csv")) == LABELS


def test_a_folder_is_read_through_the_tables_in_its_annotations(tmp_path):
    for split in ("train", "val", "test"):
        own = [photo for photo in PHOTOS if photo["split"] == split]
        put_table(tmp_path / f"annotations/{split}.csv", "path,label", "images/{id}.jpg,{label}", own)
    dataset = read(lay_out(tmp_path, "images/{id}.jpg"))
    assert (labels_of(dataset), has_the_given_splits(dataset), dataset.warnings) == (LABELS, True, [])


@pytest.mark.parametrize(
    "cells",
    [
        ["TRAIN", "TRAIN", "UNASSIGNED", "UNASSIGNED", "VALIDATION", "TEST"],
        ["", "", "NA", "", "val", "test"],
        ["train", "train", "", "", "validate", "test"],
        ["train1", "train_2", "train-2", "train 3", "val1", "test2017"],
    ],
)
@pytest.mark.parametrize("header", ["", "split,path,label"])
def test_a_split_may_be_unassigned_or_have_a_number(tmp_path, cells, header):
    table = put_table(tmp_path / "t.csv", header, lambda each: "{},{id}.jpg,{label}".format(cells[each["n"]], **each))
    dataset = read(lay_out(tmp_path, "{id}.jpg") / table.name)
    assert (labels_of(dataset), has_the_given_splits(dataset), dataset.warnings) == (LABELS, True, [])
    assert any("join the training images" in note for note in dataset.notes) == (cells[-1] != "test2017")


def numbered(folder, heading, cells):
    lay_out(folder, "{id}.jpg")
    return put_table(
        folder / "t.csv", f"id,label,{heading}", lambda each: "{id},{label},".format(**each) + cells[each["n"]]
    )


@pytest.mark.parametrize(("heading", "cells"), [("split", "000012"), ("partition", "111123")])
def test_three_numbers_count_up_from_training_to_testing(tmp_path, heading, cells):
    table = numbered(tmp_path, heading, cells)
    dataset = read(table)
    assert has_the_given_splits(dataset)
    confirming, ignoring = advised(dataset.warnings[0])
    assert (read(table, confirming).warnings, read(table, confirming).test) == ([], dataset.test)
    assert read(table, ignoring).cut == ["val", "test"]


@pytest.mark.parametrize("cells", ["000001", "111110"])
def test_of_two_numbers_the_rarer_is_for_testing(tmp_path, cells):
    assert ids_in(read(numbered(tmp_path, "split", cells)), "test") == ["p05", "p15", "p25"]


@pytest.mark.parametrize(
    ("heading", "cells"),
    [("split", "001122"), ("split", "012345"), ("fold", "000012"), ("split", ["fold0", "fold1"] * 3)],
)
def test_numbers_that_may_be_folds_are_ignored_with_a_warning(tmp_path, heading, cells):
    dataset = read(numbered(tmp_path, heading, cells))
    assert dataset.cut == ["val", "test"]
    assert f"'{heading}' of t.csv is ignored" in dataset.warnings[0]


def test_one_split_may_lie_in_numbered_folders_but_folds_are_refused(tmp_path):
    lay_out(tmp_path, "train_{day}/{label}/{id}.jpg", [photo for photo in PHOTOS if photo["n"] < 5])
    lay_out(tmp_path, "test_1/{label}/{id}.jpg", [photo for photo in PHOTOS if photo["n"] == 5])
    dataset = read(tmp_path)
    assert (labels_of(dataset), ids_in(dataset, "test")) == (LABELS, ["p05", "p15", "p25"])
    with pytest.raises(InputError, match="name the same split"):
        read(lay_out(tmp_path, "test_0/{label}/{id}.jpg"))


@pytest.mark.parametrize(
    ("header", "row", "right"),
    [
        ("file,Clinic,Severity grade,Risk", "{id},site{day},{code},{day}", "Severity grade"),
        ("file,bug,legs", "{id},{label},{day}", "bug"),
        ("file,light,bug type", "{id},light{day},{label}", "bug type"),
        ("file,category,species", "{id},wings{day},{label}", "species"),
        ("file,category,subcategory", "{id},wings{day},{label}", "subcategory"),
        ("file,label,corrected_label", "{id},wings{day},{label}", "corrected_label"),
        ("file,label,name", lambda each: f"{each['id']},{each['label'][0]},{each['label']}", "name"),
    ],
)
def test_a_rival_for_the_label_gets_a_warning_whose_advice_settles_it(tmp_path, header, row, right):
    table = put_table(lay_out(tmp_path, "{id}.jpg") / "t.csv", header, row)
    [warning] = read(table).warnings
    assert f"columns.label={right}" in advised(warning)
    settled = read(table, f"columns.label={right}")
    assert (settled.classes, settled.warnings) == (["0", "1", "2"] if "grade" in right else CLASSES, [])


def test_the_place_that_an_image_is_from_does_not_win_for_being_words(tmp_path):
    table = put_table(lay_out(tmp_path, "{id}.jpg") / "t.csv", "file,hospital,grade", "{id},site{day},{code}")
    assert read(table).classes == ["0", "1", "2"]


@pytest.mark.parametrize("header", ["file,hospital,Stufe", "file,eye,level", "file,eye,Art/Grad (#) level"])
def test_words_and_numbers_that_could_each_be_the_label_stop_with_both_settings(tmp_path, header):
    table = put_table(lay_out(tmp_path, "{id}.jpg") / "t.csv", header, "{id},side{day},{code}")
    with pytest.raises(InputError, match="could each be the label") as refusal:
        read(table)
    assert [read(table, each).classes for each in advised(refusal.value)] == [["0", "1", "2"], ["side0", "side1"]]


def test_flags_that_are_seldom_set_are_no_classes(tmp_path):
    def row(photo):
        return f"{photo['id']},{photo['n'] == 0},{photo['n'] == 1},{photo['label']}"

    table = put_table(lay_out(tmp_path, "{id}.jpg") / "t.csv", "file,dark,deleted,animal", row)
    assert labels_of(read(table)) == LABELS


def test_a_slip_that_costs_the_numbers_their_names_is_pointed_out(tmp_path):
    table = put_table(lay_out(tmp_path, "{id}.jpg") / "t.csv", "file,label,name", "{id}.jpg,{code},{label}")
    table.write_text(table.read_text().replace("ant", "ant.", 1))
    assert advised(read(table).warnings[0]) == ["columns.label=name"]


@pytest.mark.parametrize("delimiter", [" ", "\t"])
def test_rs_row_numbers_have_no_heading(tmp_path, delimiter):
    header, row = '"file" "species"', '"{code}{n}" "{id}.jpg" "{label}"'
    header, row = (text.replace('" "', f'"{delimiter}"') for text in (header, row))
    assert labels_of(read(put_table(lay_out(tmp_path, "{id}.jpg") / "t.txt", header, row))) == LABELS


@pytest.mark.parametrize("name", ["labels.csv", "trainval.txt"])
def test_the_only_other_table_beside_a_test_table_is_for_training(tmp_path, name):
    lay_out(tmp_path, "images/{id}.jpg")
    put_table(tmp_path / name, "path,label", "{id}.jpg,{label}", [each for each in PHOTOS if each["n"]])
    put_table(tmp_path / "test.csv", "path,label", "{id}.jpg,{label}", [each for each in PHOTOS if not each["n"]])
    dataset = read(tmp_path)
    assert (labels_of(dataset), ids_in(dataset, "test"), dataset.warnings) == (LABELS, ["p00", "p10", "p20"], [])
    put_table(tmp_path / "predictions.csv", "path,label", "{id}.jpg,ant")
    assert labels_of(read(tmp_path)) == LABELS
