"""The column that says which images belong together."""

import json

import pytest
from label_files import LABELS, PHOTOS, advised, examples, id_of, labels_of, lay_out, put, put_table, read

from pretune.errors import InputError

GROUPS = {photo["id"]: str(photo["n"]) for photo in PHOTOS}


def groups_of(dataset):
    return {id_of(example): example.group for example in examples(dataset)}


@pytest.mark.parametrize(("header", "typed"), [("file,Who,what", "who"), ("", "2")])
def test_groups_are_read_by_heading_or_number_and_are_never_the_label(tmp_path, header, typed):
    table = put_table(lay_out(tmp_path, "images/{id}.jpg") / "t.csv", header, "{id}.jpg,{n},{label}")
    for data in (table, tmp_path):
        dataset = read(data, f"columns.group={typed}")
        assert (labels_of(dataset), groups_of(dataset), dataset.warnings) == (LABELS, GROUPS, [])


def test_a_missing_value_is_no_group_and_a_number_is_one_in_either_spelling(tmp_path):
    cells = ["7", "7.0", "", "NA", "None", "07"]
    table = put_table(
        tmp_path / "t.csv", "id,label,patient", lambda each: "{id},{label},".format(**each) + cells[each["n"]]
    )
    dataset = read(lay_out(tmp_path, "{id}.jpg") / table.name, "columns.group=patient")
    assert [groups_of(dataset)[f"p0{n}"] for n in range(6)] == ["7", "7", None, None, None, "07"]
    assert "no group under 'patient' (9)" in dataset.warnings[0]


def test_each_splits_table_gives_its_groups_and_none_may_lack_them(tmp_path):
    for split in ("train", "val", "test"):
        own = [photo for photo in PHOTOS if photo["split"] == split]
        runs = [{"file_name": f"{each['id']}.jpg", "label": each["label"], "of": {"clip": each["n"]}} for each in own]
        put(lay_out(tmp_path, "{split}/{id}.jpg", own) / split / "metadata.jsonl", "\n".join(map(json.dumps, runs)))
    assert groups_of(read(tmp_path, "columns.group=clip")) == GROUPS
    table = tmp_path / "val/metadata.jsonl"
    table.write_text(table.read_text().replace("clip", "run"))
    with pytest.raises(InputError, match=r"val.metadata\.jsonl has no column 'clip', which columns\.group names"):
        read(tmp_path, "columns.group=clip")


@pytest.mark.parametrize(
    ("header", "row"), [("file,patient", "{id}.jpg,{n}"), ("file,label,patient", "{label}/{id}.jpg,{code},{n}")]
)
@pytest.mark.parametrize("layout", ["auto", "classes"])
def test_a_table_gives_the_groups_of_class_folders(tmp_path, header, row, layout):
    put_table(lay_out(tmp_path / "archive", "{label}/{id}.jpg") / "facts.csv", header, row)
    dataset = read(tmp_path, *advised(read(tmp_path).notes[-1]), f"layout={layout}")
    assert (labels_of(dataset), groups_of(dataset), dataset.warnings) == (LABELS, GROUPS, [])


def test_the_folder_column_may_be_the_group_too(tmp_path):
    table = put_table(lay_out(tmp_path, "{n}/{code}.jpg") / "t.csv", "file,dir,label", "{code}.jpg,{n},{label}")
    found = {each.name: each.group for each in examples(read(table, "columns.group=dir"))}
    assert found == {"{n}/{code}.jpg".format(**photo): str(photo["n"]) for photo in PHOTOS}


def test_groups_are_never_dropped_in_silence(tmp_path, folders, images):
    for data in (folders, images, "digits"):
        with pytest.raises(InputError, match=r"no table gives any image .* or remove columns\.group"):
            read(data, "columns.group=patient")
    table = put_table(lay_out(tmp_path / "own", "{label}/{id}.jpg") / "t.csv", "id,label", "{id},{label}")
    for data in (table, table.parent):
        with pytest.raises(InputError, match="no column 'patient'"):
            read(data, "columns.group=patient")


def test_an_image_has_one_group(tmp_path):
    photos = [*PHOTOS, PHOTOS[0] | {"n": 9}]
    table = put_table(lay_out(tmp_path, "{id}.jpg") / "t.csv", "id,label,video", "{id},{label},{n}", photos)
    with pytest.raises(InputError, match=r"line 20: p00\.jpg is on an earlier row too, with another group"):
        read(table, "columns.group=video")
    put_table(table, "id,label,video", "{id},{label},{n}")
    put_table(tmp_path / "u.csv", "id,label,video", "{id},{label},{day}")
    with pytest.raises(InputError, match="differ on the group of p02"):
        read(tmp_path, "columns.group=video")


@pytest.mark.parametrize("heading", ["patient", "Subject ID", "lesion_id", "videoName", "seq_id"])
def test_a_column_that_names_groups_gets_a_note_if_its_values_repeat(tmp_path, heading):
    table = put_table(lay_out(tmp_path, "{id}.jpg") / "t.csv", f"file,label,{heading}", "{id}.jpg,{label},{n}")
    [note] = read(table).notes
    grouped = read(table, *advised(note))
    assert (groups_of(grouped), grouped.notes) == (GROUPS, [])
    assert read(put_table(table, f"file,label,{heading}", "{id}.jpg,{label},{id}")).notes == []
