"""Tables of paths and labels, as people and spreadsheets save them."""

import csv
import io
import shutil

import pytest

from pretune.data.dataset import SPLITS
from pretune.data.sources import load_dataset
from pretune.errors import InputError

LABELS = {"cat": "caf\u00e9, au lait", "dog": "AC/DC; {live}", "owl": "007", "red_fox": '\u72d0 "NA"'}
ROWS = [[f"{folder}/{index}.png", label, SPLITS[index % 3]] for folder, label in LABELS.items() for index in range(6)]
HEADER = ["path", "label", "split"]


def text(rows=(HEADER, *ROWS), **dialect):
    file = io.StringIO()
    csv.writer(file, **{"lineterminator": "\n", **dialect}).writerows(rows)
    return file.getvalue()


@pytest.fixture
def read(folders):
    def read(content, name="labels.csv"):
        (folders / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return load_dataset(str(folders / name))

    return read


def test_a_clean_table(read, folders):
    dataset = read(text())
    assert dataset.classes == sorted(LABELS.values())
    assert {
        (each.name, dataset.classes[each.label], split) for split in SPLITS for each in getattr(dataset, split)
    } == {*map(tuple, ROWS)}
    assert dataset.test[0].read() == (folders / "owl/2.png").read_bytes()


SAVED = {
    "semicolons": text(delimiter=";"),
    "tabs": text(delimiter="\t"),
    "crlf": text(lineterminator="\r\n"),
    "cr": text(lineterminator="\r"),
    "byte-order mark": text().encode("utf-8-sig"),
    "unicode text": text(delimiter="\t", lineterminator="\r\n").encode("utf-16"),
    "all quoted": text(quoting=csv.QUOTE_ALL).encode("utf-8-sig"),
    "blank rows": text([[], ["", "", ""], HEADER, *ROWS[:5], [], [" "], *ROWS[5:], ["", "", ""]]),
    "title": "Photos, 2026; all\n\n" + text(delimiter=";"),
    "padded title": text([["My photos", "", ""], HEADER, *ROWS]),
    "sep line": "sep=;\n" + text(delimiter=";"),
    "header case": text([[" Path", "LABEL ", "Split"], *ROWS]),
    "other header": text([["File name", "Class", "Set"], *ROWS]),
    "unknown split heading": text([["path", "label", "data set"], *ROWS]),
    "notes of two lines": text([[*HEADER, "note"], *([*row, 'a "b"\nc'] for row in ROWS)]),
    "foreign header": text([["foto", "art", "teil"], *ROWS]),
    "no header": text(ROWS),
    "repeated header": text([HEADER, *ROWS[:9], HEADER, *ROWS[9:]]),
    "backslashes": text([HEADER, *([".\\" + path.replace("/", "\\"), *rest] for path, *rest in ROWS)]),
    "other order": text([row[::-1] for row in (HEADER, *ROWS[::-1])]),
    "more columns": text([["", *HEADER, "class"], *([index, *row, "x"] for index, row in enumerate(ROWS))]),
    "trailing commas": text([[*row, "", ""] for row in (HEADER, *ROWS)]),
    "split spelling": text().replace(",val\n", ", Validation\n").replace(",test\n", ",TEST \n"),
    "decomposed accent": text().replace("\u00e9", "e\u0301"),
    "no-break space": text().replace("au lait", "au\u00a0lait", 1),
    "a row twice": text([HEADER, *ROWS, ROWS[0]]),
}


@pytest.mark.parametrize("way", SAVED)
def test_it_is_read_the_same_however_it_was_saved(read, way):
    assert read(SAVED[way]) == read(text())


def test_without_splits_it_is_cut_as_the_folders_are(read, folders):
    rows = [[f"{file.parent.name}/{file.name}", file.parent.name] for file in folders.glob("*/*.png")]
    assert read(text([HEADER[:2], *rows], delimiter="\t"), "labels.tsv") == load_dataset(str(folders))
    assert read(text([HEADER, *rows])) == load_dataset(str(folders))


def test_paths_may_be_absolute_or_start_in_a_folder_beside_the_table(folders, tmp_path):
    (tmp_path / "beside.csv").write_text(text())
    (tmp_path / "absolute.csv").write_text(text([HEADER, *([folders / path, *rest] for path, *rest in ROWS)]))
    beside, absolute = (load_dataset(str(tmp_path / name)) for name in ("beside.csv", "absolute.csv"))
    assert [each.location for each in beside.train] == [each.location for each in absolute.train]
    shutil.copytree(folders, tmp_path / "backup")
    with pytest.raises(InputError, match="are in both"):
        load_dataset(str(tmp_path / "beside.csv"))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (text().encode("cp1252", "replace"), "Save it as 'CSV UTF-8'"),
        ("", "no header with a 'path' and a 'label'"),
        (
            "image,class,category\ncat/1.png,cat,pet\ndog/1.png,dog,pet\n",
            "'class' and 'category' could each be the label",
        ),
        (text([["path", "label", "Label"], *ROWS]), "'label' and 'Label' could each be"),
        ("path,label\ncat/1.png,cat, tabby\n", "line 2: it has more cells"),
        (text() + ",cat,train\n", "line 26: the path is empty"),
        (text() + "cat/9.png,cat,holdout\n", "line 26: the split 'holdout' is not known"),
        (text() + "owl/0.png,007,test\n", "line 26: owl/0.png is on line 14 too, with another split"),
        (text() + "owl/0.png,cat,train\n", "with another label"),
        (text() + 'cat/8.png,"cat,train\ncat/9.png,cat,train\n', "line 26: a quote here is not closed"),
        ('path,label,note\ncat/1.png,cat,"blurry\ndog/1.png,dog,\n', "line 2: a quote here is not closed"),
        (text() + 'cat/8.png,"wild\ncat",train\n', "line 26: the label runs over several lines"),
        ("path,label\ncat/1.png,cat\nTotal,1\n", "line 3: 'Total' is not an image file"),
        ("path,label\ncat/1.png,cat\n", "fewer than two classes"),
    ],
    ids=lambda value: value[-30:],
)
def test_an_ambiguous_table_is_refused_with_the_cause(read, content, message):
    with pytest.raises(InputError, match=message):
        read(content)


def test_a_workbook_is_refused_with_the_remedy(read):
    with pytest.raises(InputError, match="is a spreadsheet"):
        read(b"PK", "labels.XLSX")
