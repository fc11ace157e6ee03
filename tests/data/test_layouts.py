"""Data sets in the layouts that they are published and exported in. Listing opens no image, so the files are empty."""

import json

import pytest

from pretune.data.dataset import SPLITS, Reading
from pretune.data.sources import load_dataset
from pretune.errors import InputError

CLASSES = ["ant", "bee", "sea gull"]
SPLIT_OF = ["train", "train", "train", "val", "test", "test"]
PHOTOS = [
    {"label": label, "code": code, "n": n, "id": f"p{code}{n}", "split": split}
    for code, label in enumerate(CLASSES)
    for n, split in enumerate(SPLIT_OF)
]


@pytest.fixture
def write(tmp_path):
    """Place every photo by a pattern, and write tables with a line for each that lies in the table's own split."""

    def write(place, tables=None, names=None):
        for photo in PHOTOS:
            own = photo | {"split": (names or {}).get(photo["split"], photo["split"]), "day": photo["n"] % 2}
            (file := tmp_path / place.format(**own)).parent.mkdir(parents=True, exist_ok=True)
            file.touch()
        for pattern, (header, row) in (tables or {}).items():
            lines = {}
            for photo in PHOTOS:
                own = photo | {"day": photo["n"] % 2}
                line = row(own) if callable(row) else row.format(**own)
                lines.setdefault(pattern.format(**own), [header] if header else []).append(line)
            for name, rows in lines.items():
                (tmp_path / name).parent.mkdir(exist_ok=True)
                (tmp_path / name).write_text("\n".join(rows) + "\n")
        return tmp_path

    return write


def assert_read(data, reading=None, splits=SPLIT_OF):
    """Each photo has its own label, and its own split unless `splits` leaves that to the cut."""
    dataset = load_dataset(str(data), reading or Reading())
    found = {}
    for split in SPLITS:
        for example in getattr(dataset, split):
            example.read()
            name = dataset.classes[example.label]
            found[example.name.rpartition(".")[0][-3:]] = dataset.words.get(name, name), split
    assert sum(len(getattr(dataset, split)) for split in SPLITS) == len(PHOTOS)
    for photo in PHOTOS:
        label, split = found[photo["id"]]
        assert label == photo["label"]
        assert not splits or split in splits[photo["n"]]
    return dataset


def one_hot(photo):
    return ", ".join([f"{photo['id']}.jpg", *(str(int(label == photo["label"])) for label in CLASSES)])


@pytest.mark.parametrize(
    ("place", "names"),
    [
        ("seg_{split}/seg_{split}/{label}/{id}.jpg", None),
        ("{split}/{split}/{label}/{id}.jpg", None),
        ("archive/insects/{split}/images/{label}/{id}.jpg", None),
        ("{split}/{label}/{id}.jpg", {"train": "BugsTrain", "val": "validation 2024", "test": "final-testset"}),
        ("{label}/{split}/{id}.jpg", None),
    ],
)
def test_splits_are_found_under_longer_names_in_wrappers_and_inside_classes(write, place, names):
    assert assert_read(write(place, names=names)).warnings == []


def test_classes_that_only_sound_like_splits_stay_classes(write, tmp_path):
    for name in ("freight_train/red", "freight_train/blue", "test_tube/full"):
        (tmp_path / name).mkdir(parents=True)
        (tmp_path / name / "1.jpg").touch()
    assert load_dataset(str(tmp_path)).classes == ["freight_train", "test_tube"]


def test_batches_of_class_folders_are_pointed_out_with_the_setting_that_reads_them(write):
    folder = write("day{day}/{label}/{id}.jpg")
    assert "layout=batches" in load_dataset(str(folder)).warnings[0]
    assert load_dataset(str(folder), Reading("classes")).warnings == []
    assert_read(folder, Reading("batches"), splits=None)


def test_an_unsorted_split_is_no_class_and_its_table_can_be_asked_for(write, tmp_path):
    write("train/{label}/images/{id}.jpg")
    (tmp_path / "val/images").mkdir(parents=True)
    for number in range(6):
        (tmp_path / f"val/images/v{number}.jpg").touch()
    rows = [f"v{number}.jpg\t{CLASSES[number % 3]}\t0\t{number}\t9\t9" for number in range(6)]
    (tmp_path / "val/truth.txt").write_text("\n".join(rows))
    dataset = load_dataset(str(tmp_path))
    assert (dataset.classes, dataset.cut) == (CLASSES, ["val", "test"])
    assert "val/images is no class" in dataset.warnings[0]
    assert "val/truth.txt, use --set layout=table" in dataset.warnings[-1]
    dataset = load_dataset(str(tmp_path), Reading("table"))
    assert [(each.name, each.label) for each in dataset.val[:2]] == [("val/images/v0.jpg", 0), ("val/images/v3.jpg", 0)]
    assert len(dataset.train) + len(dataset.test) == len(PHOTOS)


def test_a_split_with_other_folders_than_the_training_classes_is_asked_about(write, tmp_path):
    write("train/{label}/{id}.jpg")
    write("val/{code}/{id}.jpg")
    with pytest.raises(InputError, match=r"none of the training classes.*layout=splits"):
        load_dataset(str(tmp_path))
    assert len(load_dataset(str(tmp_path), Reading("splits")).classes) == 6


FOLDERS_WITH_TABLES = {
    "metadata in each split": ("{split}/{id}.jpg", "{split}/metadata.csv", "file_name,label", "{id}.jpg,{label}"),
    "JSON Lines in each split": (
        "{split}/pics/{id}.jpg",
        "{split}/metadata.jsonl",
        "",
        lambda photo: json.dumps({"file_name": f"pics/{photo['id']}.jpg", "label": [photo["label"]]}),
    ),
    "one-hot in each split": ("{split}/{id}.jpg", "{split}/_classes.csv", "filename, ant, bee, sea gull", one_hot),
    "a table for each split": ("{split}_images/{id}.png", "{split}.csv", "id_code,diagnosis", "{id},{label}"),
    "a list for each split": ("img/{id}.jpg", "{split}_list.txt", "", "img/{id}.jpg {label}"),
    "metadata over batches": (
        "d{day}/{id}.jpg",
        "metadata.csv",
        "file_name,kind,set",
        "d{day}/{id}.jpg,{label},{split}",
    ),
    "metadata with splits": (
        "{label}/{id}.jpg",
        "metadata.csv",
        "file,label,split",
        "{label}/{id}.jpg,{label},{split}",
    ),
    "one table over split folders": ("{split}/{id}.jpg", "labels.csv", "id,label", "{id},{label}"),
    "names alone": ("{split}/{label}/{id}.jpg", "all.csv", "file,label,split", "{id}.jpg,{label},{split}"),
}


@pytest.mark.parametrize("way", FOLDERS_WITH_TABLES)
def test_a_folder_is_read_through_its_tables(write, way):
    place, name, header, row = FOLDERS_WITH_TABLES[way]
    assert assert_read(write(place, {name: (header, row)})).warnings == []


def test_each_batch_may_have_its_own_metadata(write):
    folder = write("day{day}/{id}.jpg", {"day{day}/metadata.csv": ("file_name,label", "{id}.jpg,{label}")})
    assert_read(folder, splits=None)


def test_a_competitions_test_images_have_no_labels(write, tmp_path):
    write("train/{id}.jpg", {"train.csv": ("id,breed", "{id},{label}")})
    write("test/{id}.jpg", {"test.csv": ("id", "{id}"), "sample_submission.csv": ("id,breed", "{id},ant")})
    dataset = assert_read(tmp_path, splits=None)
    assert all(each.name.startswith("train/") for each in dataset.test)


def test_folders_and_a_table_that_disagree_are_both_named(write):
    sites = {"train": "creek", "val": "ridge", "test": "ridge"}
    folder = write("{split}/{id}.jpg", {"labels.csv": ("path,label", "{id}.jpg,{label}")}, sites)
    with pytest.raises(InputError, match=r"creek, ridge.*ant, bee.*labels.csv, use --set layout=table.*layout=classes"):
        load_dataset(str(folder))
    assert_read(folder, Reading("table"), splits=None)
    assert load_dataset(str(folder), Reading("classes")).classes == ["creek", "ridge"]


def test_a_table_of_labels_wins_over_numbered_folders(write):
    folder = write("day{day}/{id}.jpg", {"labels.csv": ("path,label", "day{day}/{id}.jpg,{label}")})
    assert (
        "day0, day1 are no classes. If they are, use --set layout=classes" in assert_read(folder, splits=None).notes[1]
    )
    assert load_dataset(str(folder), Reading("classes")).classes == ["day0", "day1"]


@pytest.mark.parametrize(
    ("name", "header", "row", "warning"),
    [
        ("labels.csv", "path,label", "{label}/{id}.jpg,{code}", None),
        ("README.txt", "Insects, by us", "Photo {n} of {label}", None),
        ("labels.csv", "path,label,split", "{label}/{id}.jpg,{label},{split}", "has other splits"),
        ("images.txt", "", "{code}{n}\t{label}/{id}.jpg", "The folders' are used"),
        ("metadata.csv", "file_name,author", "{label}/{id}.jpg,user{day}", "The folders' are used"),
        ("predicted.csv", "image,label", "{label}/{id}.jpg,ant", "has other labels"),
        ("metadata.csv", "file_name,text", "{label}/{id}.jpg,photo {id}", "Its columns are file_name, text"),
    ],
)
def test_class_folders_stand_beside_a_table_that_agrees_or_is_about_something_else(write, name, header, row, warning):
    dataset = assert_read(write("{label}/{id}.jpg", {name: (header, row)}), splits=None)
    assert [warning in each for each in dataset.warnings] == ([True] if warning else [])


TABLES = {
    "ids": ("train/{id}.jpeg", "id,species,set", "{id},{label},{split}"),
    "ids and no header": ("all/{id}.jpg", "", "{id},{label},{split}"),
    "paths without endings": ("images/{label}/{id}.JPG", "path,label,split", "{label}/{id},{label},{split}"),
    "upload paths": ("upload/1/ab-{id}.jpg", "id,choice,image,set", "{n},{label},/data/upload/1/ab-{id}.jpg,{split}"),
    "URLs": ("my pics/a {id}.jpg", "image,choice,set", "/files/?d=my%20pics/a%20{id}.jpg,{label},{split}"),
    "plural headings": ("{id}.jpg", "class index,filepaths,labels,data set", "{code},{id}.jpg,{label},{split}"),
    "foreign headings": ("{id}.jpg", "teil;foto;art", "{split};{id}.jpg;{label}"),
    "spaces": ("my pics/{id}.jpg", "", "my pics/{id}.jpg  {label} {split}"),
    "ids and spaces": ("{id}.jpg", "", "{id} {label} {split}"),
    "a title that names an image": ("{id}.jpg", "From p00.jpg\npath,label,set", "{id}.jpg,{label},{split}"),
    "split first": ("{id}.jpg", "", "{split},gs://bucket/{id}.jpg,{label}"),
    "numbers beside names": ("{id}.jpg", "image,label,class_name,set", "{id}.jpg,{code},{label},{split}"),
    "numbers beside others": ("{id}.jpg", "image,label,n,animal,set", "{id}.jpg,{code},{n},{label},{split}"),
    "two candidates": ("{id}.jpg", "image,class,class_name,set", "{id}.jpg,{code},{label},{split}"),
    "listed labels": ("{id}.jpg", "image,labels,set", "{id}.jpg,['{label}'],{split}"),
    "flags": (
        "{id}.jpg",
        "path,label,is_valid,is test",
        lambda photo: f"{photo['id']}.jpg,{photo['label']},{photo['split'] == 'val'},{int(photo['split'] == 'test')}",
    ),
}


@pytest.mark.parametrize("way", TABLES)
def test_an_exported_table_is_read(write, way):
    place, header, row = TABLES[way]
    assert assert_read(write(place, {"export.csv": (header, row)}) / "export.csv").warnings == []


def test_a_json_array_is_a_table(write, tmp_path):
    write("{id}.jpg")
    runs = [{"image": f"{each['id']}.jpg", "choice": each["label"], "split": each["split"]} for each in PHOTOS]
    (tmp_path / "export.json").write_text(json.dumps(runs, indent=1))
    assert_read(tmp_path / "export.json")


def test_a_flag_of_training_leaves_the_rest_for_testing(write):
    table = {
        "t.csv": ("path,label,is_training_image", lambda each: f"{each['id']},{each['label']},{int(each['n'] < 4)}")
    }
    assert_read(write("{id}.jpg", table) / "t.csv", splits=["train val"] * 4 + ["test"] * 2)


@pytest.mark.parametrize(
    ("header", "row", "message", "reading"),
    [
        ("pic,who,what", "{id}.jpg,user{day},{label}", "'who' and 'what' could each be the label", {"label": "What"}),
        ("a,b,label", "{id}.jpg,x{id}.jpg,{label}", "'a' and 'b' could each be the path", {"path": "a"}),
        ("key,label", "{id},{label}", "plainly the path. Its columns are key, label", {"path": "key"}),
        ("", "{id}.jpg,user{day},{label}", "'2' and '3' could each be the label", {"label": "3"}),
        ("path,label,valid", "{id}.jpg,{label},yes", "or the rows that are sound", {"split": "none"}),
        (
            "path,label,part",
            lambda photo: "{id}.jpg,{label},{split}".format(**photo).replace("val", "hold"),
            "'hold' is not known",
            {"split": "none"},
        ),
    ],
)
def test_what_cannot_be_told_is_refused_and_a_setting_decides(write, header, row, message, reading):
    table = write("{id}.jpg", {"t.csv": (header, row)}) / "t.csv"
    with pytest.raises(InputError, match=rf"(?s){message}.*columns\.{next(iter(reading))}="):
        load_dataset(str(table))
    assert_read(table, Reading(**reading), splits=None)


def test_a_named_column_that_is_missing_and_a_column_of_folds_are_pointed_out(write):
    table = write("{id}.jpg", {"t.csv": ("path,label,kfold", "{id}.jpg,{label},{n}")}) / "t.csv"
    assert "'kfold' of t.csv is ignored" in load_dataset(str(table)).warnings[0]
    with pytest.raises(InputError, match=r"no column 'kind', which columns\.label names\. Its columns are path, label"):
        load_dataset(str(table), Reading(label="kind"))


@pytest.mark.parametrize(
    "several", ["ant bee", "ant|bee", '"ant, bee"', "\"['ant', 'bee']\"", "ant\np00.jpg,bee", "ant,bee", "3 7"]
)
def test_several_labels_are_refused(write, several):
    def row(photo):
        return f"{photo['id']}.jpg,{several if photo['id'] == 'p00' else photo['label']}"

    with pytest.raises(InputError, match="gives each image one class"):
        load_dataset(str(write("{id}.jpg", {"t.csv": ("path,label", row)}) / "t.csv"))


def test_several_ones_in_a_one_hot_row_are_refused(write):
    table = {"_classes.csv": ("filename,ant,bee,sea gull", lambda each: one_hot(each).replace("1, 0, 0", "1, 1, 0"))}
    with pytest.raises(InputError, match="line 2: it has several labels, ant, bee"):
        load_dataset(str(write("{id}.jpg", table)))


@pytest.mark.parametrize(("header", "row"), [("path,label,is_valid", "{label},0"), ("path,ant,bee", "1,0")])
def test_one_stray_cell_does_not_hide_a_column_of_flags(write, header, row):
    table = write("{id}.jpg", {"t.csv": (header, "{id}.jpg," + row)}) / "t.csv"
    table.write_text(table.read_text().replace(",0\n", ",maybe\n", 1))
    with pytest.raises(InputError, match=r"line 2: 'maybe' under .* is neither true nor false"):
        load_dataset(str(table))


def test_a_slip_in_a_name_beside_a_number_changes_nothing_and_a_missing_label_is_pointed_out(write):
    table = write("{id}.jpg", {"t.csv": ("path,label,name", "{id}.jpg,{code},{label}")}) / "t.csv"
    table.write_text(table.read_text().replace("ant", "ANT", 1))
    assert_read(table, splits=None)
    table.write_text(table.read_text().replace(",2,", ",#N/A,", 1))
    dataset = load_dataset(str(table))
    assert (dataset.words, dataset.unlabelled) == (dict(zip("012", CLASSES, strict=True)), 1)
    assert "If '#N/A' is a class" in dataset.warnings[0]


def test_a_namesake_never_stands_in_for_an_image(write, tmp_path):
    write("photos/{id}.jpg", {"t.csv": ("id,label", "{id},{label}")})
    write("masks/{id}.png")
    with pytest.raises(InputError, match=r"'p00' could be masks/p00\.png or photos/p00\.jpg"):
        load_dataset(str(tmp_path / "t.csv"))
    (tmp_path / "masks").rename(tmp_path / "test")
    (tmp_path / "photos").rename(tmp_path / "train")
    (tmp_path / "train/p00.jpg").unlink()
    with pytest.raises(InputError, match="line 2: 'p00' is not an image file"):
        load_dataset(str(tmp_path / "t.csv"))


def test_the_model_reads_the_names_beside_numbers_unless_it_is_given_others(folders, look):
    files = sorted(folders.glob("*/*.png"))
    codes = {"owl": 0, "cat": 1, "dog": 2, "red_fox": 3}
    rows = [f"{file.parent.name}/{file.name},{codes[file.parent.name]},{file.parent.name}" for file in files]
    (table := folders / "t.csv").write_text("\n".join(["path,label,name", *rows]))
    assert look(table).selection.classes.names == [*codes]
    renamed = look(table, class_names={"0": "barn owl", "cat": "kitten"})
    assert renamed.selection.classes.base == ["barn owl", "kitten"]
    assert look(table, columns={"label": "label"}).selection.classes.names == [*"0123"]


def test_a_link_that_points_at_itself_is_one_broken_file(folders, look):
    (folders / "cat/loop.png").symlink_to("loop.png")
    [error] = look(folders, shots="all").errors
    assert "cat/loop.png: Too many levels of symbolic links" in error


@pytest.mark.parametrize("folder", ["", "images/"])
def test_a_missing_file_and_a_repeated_row_do_not_set_off_a_search_among_copies(write, tmp_path, folder):
    write("old/thumbs/{id}.jpg")
    table = write(folder + "{id}.jpg", {"t.csv": ("path,label,split", "{id}.jpg,{label},{split}")}) / "t.csv"
    table.write_text(table.read_text() + "p00.jpg,ant,train\n")
    (tmp_path / folder / "p01.jpg").unlink()
    ants = load_dataset(str(table)).train[:3]
    assert [each.location for each in ants] == [str(tmp_path / folder / f"p0{n}.jpg") for n in range(3)]


@pytest.mark.parametrize("path", ["{n}.jpg", "https://host/x/{label}/{n}.jpg?signature=a/b"])
def test_names_that_every_class_has_are_told_apart_by_their_folders(write, path):
    table = write("{label}/{n}.jpg", {"t.csv": ("path,label,split", path + ",{label},{split}")}) / "t.csv"
    assert [each.name for each in load_dataset(str(table)).val] == [f"{name}/3.jpg" for name in CLASSES]


def test_columns_of_flags_do_not_silently_replace_the_labels(write):
    def row(photo):
        return f"{photo['id']}.jpg,{photo['day']},{1 - photo['day']},{photo['label']}"

    table = write("{id}.jpg", {"t.csv": ("path,label,healthy,kind", row)}) / "t.csv"
    assert load_dataset(str(table)).classes == ["0", "1"]
    table.write_text(table.read_text().replace("label", "sick"))
    assert "columns.label=kind" in load_dataset(str(table)).warnings[0]


@pytest.mark.parametrize(
    ("header", "row", "message"),
    [
        ("path;label", "{id}.jpg;{{'a': {n}, 'b': '{label}'", "the label is a nested record"),
        ("path,label,is_valid_image", "{id}.jpg,{label},1", "or the rows that are sound"),
        ("path,label,phase", lambda each: f"{each['id']},{each['label']},{['train', 'eval'][each['day']]}", "'eval'"),
    ],
)
def test_columns_that_would_be_misread_are_refused(write, header, row, message):
    with pytest.raises(InputError, match=message):
        load_dataset(str(write("{id}.jpg", {"t.csv": (header, row)}) / "t.csv"))


@pytest.mark.parametrize(("header", "row"), [("id,label", "t{id},ant"), ("id,site", "t{id},site{day}")])
def test_a_test_table_with_placeholders_or_other_facts_gives_no_labels(write, tmp_path, header, row):
    write("train/{id}.jpg", {"train.csv": ("id,label", "{id},{label}")})
    write("test/t{id}.jpg", {"test.csv": (header, row)})
    assert "test.csv is ignored" in assert_read(tmp_path, splits=None).warnings[0]


def test_no_table_of_a_split_is_left_out_in_silence(write, tmp_path):
    write("img/{id}.jpg", {"train.csv": ("path,label", "img/{id}.jpg,{label}")})
    write("img/v{id}.jpg", {"holdout.csv": ("path,label", "img/v{id}.jpg,{label}")})
    assert "holdout.csv is not read. It lists other images" in load_dataset(str(tmp_path)).warnings[0]
    table = (tmp_path / "holdout.csv").rename(tmp_path / "dev.csv")
    assert [each.name for each in load_dataset(str(tmp_path)).val] == [f"img/v{each['id']}.jpg" for each in PHOTOS]
    table.write_text(table.read_text().replace("img/v", "gone/x"))
    with pytest.raises(InputError, match=r"dev\.csv lists are missing"):
        load_dataset(str(tmp_path))


def test_metadata_keeps_the_names_of_class_folders_or_says_that_it_overrules_them(write):
    table = {"metadata.csv": ("file_name,label,split", "{label}/{id}.jpg,{code},{split}")}
    assert_read(write("{label}/{id}.jpg", table))
    table = {"metadata.csv": ("file_name,label", "{label}/{id}.jpg,day{day}")}
    dataset = load_dataset(str(write("{label}/{id}.jpg", table)))
    assert dataset.classes == ["day0", "day1"]
    assert "layout=classes" in dataset.warnings[0]


def test_a_table_that_labels_an_unsorted_test_folder_is_pointed_out(write, tmp_path):
    write("Train/{code}/{id}.png", {"Train.csv": ("ClassId,Path", "{code},Train/{code}/{id}.png")})
    write("Test/t{id}.png", {"Test.csv": ("ClassId,Path", "{code},Test/t{id}.png")})
    assert "layout=table" in load_dataset(str(tmp_path)).warnings[-1]
    assert len(load_dataset(str(tmp_path), Reading("table")).test) == len(PHOTOS)


def test_unsorted_splits_are_not_taken_for_classes_in_silence(write):
    folder = write("{split}/{id}.jpg", names={"val": "train", "test": "test1"})
    assert "may be none: test1, train" in load_dataset(str(folder)).warnings[0]


def test_the_only_training_class_is_no_wrapper(write):
    write("train/good/day{day}/{id}.jpg")
    write("test/good/{id}.jpg")
    assert load_dataset(str(write("test/bad/{id}.jpg"))).classes == ["bad", "good"]


def test_class_folders_beside_other_folders_are_pointed_to(write):
    folder = write("images/{label}/{id}.jpg", {"meta/{split}.txt": ("", "{label}/{id}")})
    with pytest.raises(InputError, match="images, give that folder"):
        load_dataset(str(folder))


@pytest.mark.parametrize("name", ["Tomato_{label}", "n0{code}"])
def test_class_folders_with_alike_names_are_no_batches(write, name):
    folder = write(name + "/{id}.jpg", {"metadata.csv": ("file_name,author", name + "/{id}.jpg,user{day}")})
    assert load_dataset(str(folder)).classes == [name.format(label=label, code=at) for at, label in enumerate(CLASSES)]


def test_tables_that_spell_their_classes_differently_are_pointed_out(write):
    write("train/{id}.jpg", {"train.csv": ("id,label", "{id},{code}")})
    folder = write("val/v{id}.jpg", {"val.csv": ("id,label", "v{id},{label}")})
    assert "in val.csv have no training images: ant, bee" in load_dataset(str(folder)).warnings[0]


def test_under_a_header_each_word_of_a_list_is_a_cell(write):
    table = write("{id}.jpg", {"t.txt": ("id kind size", "{id} kind{code} {n}")}) / "t.txt"
    assert load_dataset(str(table)).classes == ["kind0", "kind1", "kind2"]
