"""`pretune label` without a browser: its server, its file, `--next`, and the classifier that follows."""

import csv
import io
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
from PIL import Image, ImageOps

import pretune
from pretune.data.sources import load_dataset
from pretune.decision.search import Search
from pretune.errors import InputError
from pretune.labelling import encoding
from pretune.labelling.opening import open_session
from pretune.labelling.page import page_of
from pretune.labelling.suggestion import labelling_definition
from pretune.observer import Observer
from pretune.parts.core.arguments import Pool

CLASSES = ["cat", "dog", "owl"]


@pytest.fixture
def photos(tmp_path):
    """Each image's class is the start of its name."""
    for label, name in enumerate(CLASSES):
        for number in range(20):
            tiny.write_picture(tmp_path / "photos" / f"day {number % 2}" / f"{name}-{number}.png", label)
    return tmp_path / "photos"


class Visit:
    def __init__(self, session):
        self.session, self.client = session, page_of(session).test_client()

    def cards(self, view="label"):
        return self.client.get(f"/screen?view={view}").json["cards"]

    def say(self, cards, label=lambda card: card["path"].split("/")[-1].partition("-")[0], **more):
        answers = [{"image": card["image"], "label": label(card), **more} for card in cards]
        return self.client.post("/answers", json=answers)

    def rows(self):
        return [*csv.DictReader(io.StringIO(self.session.file.path.read_text("utf-8-sig")))]


@pytest.fixture
def visit(clip_name):
    def start(source, classes=CLASSES, labels=None, *, encoded=True, **settings):
        session = open_session(
            source, classes, labels, labelling_definition({"backbone": clip_name, **settings}), Observer()
        )
        if encoded:
            session.encoding.run({*session.answers()}, Observer())
        return Visit(session)

    return start


def labels_in(data):
    dataset = load_dataset(str(data))
    return {each.location: dataset.classes[each.label] for each in (*dataset.train, *dataset.val, *dataset.test)}


def contents(folder):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*") if path.is_file()}


def test_answers_are_data_at_once_a_restart_goes_on_and_the_folder_stays_as_it_was(photos, visit):
    before, page = contents(photos), visit(photos)
    first = page.cards()
    page.say(first[:10])
    page.say(first[10:11], lambda _: "(none)")
    status = page.say(first[11:], lambda _: "").json
    assert (status["answered"], status["images"], sum(count for _, count in status["classes"])) == (12, 60, 10)
    expected = {str(photos / card["path"]): card["path"][6:9] for card in first[:10]}
    assert labels_in(photos.with_name("photos-labels.csv")) == expected

    second = page.cards()
    assert not {card["path"] for card in second} & {card["path"] for card in first}
    assert [card["path"] for card in visit(photos).cards()] == [card["path"] for card in second]
    assert contents(photos) == before


def test_undoing_removes_the_row_and_what_another_program_saved_meanwhile_stays(photos, visit):
    page = visit(photos)
    cards = page.cards()
    page.say(cards[:2])
    file = page.session.file.path
    file.write_text(file.read_text().replace("picked", "picked,note") + "elsewhere.png,cat,,mine\n")
    page.say(cards[:1], lambda _: None)
    assert [(row["path"], row["note"]) for row in page.rows()] == [
        (f"photos/{cards[1]['path']}", ""),
        ("elsewhere.png", "mine"),
    ]


def test_a_class_can_be_added_and_names_stay_text_in_the_file_and_come_back_as_typed(photos, visit):
    odd = tiny.write_picture(photos / '=cmd|"a, b".png')
    page = visit(photos, labels=photos / "labels.csv")
    cards = [
        {"image": number}
        for number, _ in sorted(enumerate(page.session.encoding.images), key=lambda each: each[1].name)
    ]
    for card, label in zip(cards, ["=1+1", "Größe, 大", " CAT "], strict=False):
        status = page.say([card], lambda _, label=label: label).json
    assert [name for name, _ in status["classes"]] == [*CLASSES, "=1+1", "Größe, 大"]
    assert [row["label"] for row in page.rows()] == ["'=1+1", "Größe, 大", "cat"]
    assert page.rows()[0]["path"] == f"'{odd.name}"
    assert labels_in(photos / "labels.csv")[str(odd)] == "=1+1"
    assert len(page.cards()) == 12


@pytest.mark.parametrize(
    ("label", "cause"), [("unlabelled", "as no label"), (" ", "as no label"), ("word " * 99, "word")]
)
def test_a_class_that_would_be_lost_or_cannot_be_read_is_refused_and_nothing_is_saved(photos, visit, label, cause):
    page = visit(photos)
    refusal = page.say(page.cards()[:1], lambda _: label)
    assert (refusal.status_code, refusal.mimetype) == (400, "text/plain")
    assert cause in refusal.text
    assert not page.session.file.path.exists()


def test_only_the_folders_images_are_served_and_without_their_metadata(photos, visit, tmp_path):
    Image.new("RGB", (64, 64)).save(photos / "a.jpg", comment="at home")
    secret = tiny.write_picture(tmp_path / "secret.png", 7)
    (tmp_path / "photos-labels.csv").write_text(f"path,label\n{secret.name},cat\n")
    page = visit(photos)
    served = [page.client.get(f"/images/{number}") for number in range(62)]
    assert [each.status_code for each in served] == [200] * 61 + [404]
    assert not any(b"at home" in each.data for each in served)
    for path in ("/images/-1", "/images/../secret.png", "/session.py", "/..%2Fapi.py", "/static/page.js"):
        assert page.client.get(path).status_code == 404
    assert page.say([{"image": -1}], lambda _: "cat").status_code == 400
    assert page.client.post("/answers", data="[]").status_code == 415


def test_copies_masks_and_broken_files_are_never_offered(tmp_path, visit):
    folder = tmp_path / "scenes"
    folder.mkdir()
    for number in range(15):
        tiny.scene(number).save(folder / f"{number}-a.jpg")
        ImageOps.mirror(tiny.scene(number)).resize((96, 72)).save(folder / f"z{number}-b.jpg")
        Image.new("L", (128, 96), number).save(folder / f"{number}-a_mask.png")
    (folder / "broken.jpg").write_text("no image")
    page, offered = visit(folder), []
    while cards := page.cards():
        offered += [int(card["path"].lstrip("z").partition("-")[0]) for card in cards]
        page.say(cards, lambda _: "cat")
    assert sorted(offered) == [*range(15)]


def test_labelling_begins_before_the_encoding_has_ended(photos, visit, monkeypatch):
    monkeypatch.setattr(encoding, "_LEAST_SECONDS", 0)
    page, seen = visit(photos, encoded=False), []

    class Labeller(Observer):
        def images(self, doing, done, total):
            if doing == "Encoding images" and done < total:
                seen.append((done, len(page.cards()), page.client.get("/status").json["is_encoding"]))

    page.session.encoding.is_running = True
    page.session.encoding.run(set(), Labeller(), in_waves=True)
    assert seen == [(0, 0, True), (32, 12, True)]
    assert len(page.session.encoding.latest.images) == 60


def test_an_encoding_that_fails_says_so_on_the_page(tmp_path, visit):
    (tmp_path / "empty").mkdir()
    (tmp_path / "empty/a.jpg").touch()
    page = visit(tmp_path / "empty", encoded=False)
    page.session.encoding.start(set(), Observer())
    page.session.encoding._thread.join()
    status = page.client.get("/status").json
    assert "a.jpg: an empty file" in status["failure"]
    assert not status["is_encoding"]


@pytest.mark.parametrize("as_table", [False, True])
def test_given_labels_are_reviewed_in_a_copy_that_keeps_their_splits(tmp_path, visit, as_table):
    source = tmp_path / "sorted"
    tiny.write_folders(source / "train", dict.fromkeys(CLASSES, 12))
    tiny.write_folders(source / "test", dict.fromkeys(CLASSES, 2), "t")
    wrong = tiny.write_picture(source / "train/cat/wrong.png", 2)
    if as_table:
        rows = [f"{path.relative_to(tmp_path)},{path.parent.name},{path.parts[-3]}" for path in source.rglob("*.png")]
        (source := tmp_path / "sorted.csv").write_text("\n".join(["file,species,split", *rows]))
    before, page = labels_in(source), visit(source, None)
    [card] = page.cards("review")
    assert (card["path"].rpartition("/")[2], card["label"], card["guess"]) == ("wrong.png", "cat", "owl")

    page.say([card], lambda _: "cat", is_reviewed=True)
    assert page.cards("review") == visit(source, None).cards("review") == []
    page.say([card], lambda _: "owl", is_reviewed=True)
    assert labels_in(tmp_path / "sorted-labels.csv") == before | {str(wrong): "owl"}
    assert labels_in(source) == before
    assert len(load_dataset(str(tmp_path / "sorted-labels.csv")).test) == 6
    assert visit(tmp_path / "sorted-labels.csv", None).session.file.path == page.session.file.path


def test_next_and_python_list_what_the_page_shows_and_the_list_can_be_filled_in(photos, visit, cli, clip_name):
    command = ["label", "photos", "--classes", "cat,dog,owl", "--backbone", clip_name, "--next", 12]
    rows = [*csv.DictReader(io.StringIO(cli(*command).stdout))]
    listed = pretune.images_to_label(photos, CLASSES, overrides={"backbone": clip_name})
    assert [(row["path"], row["picked"], row["guess"]) for row in rows] == [
        (each.path, each.picked, each.guess) for each in listed
    ]
    assert {each.path for each in listed} == {str(photos / card["path"]) for card in visit(photos).cards()}

    with photos.with_name("photos-labels.csv").open("w") as file:
        writer = csv.DictWriter(file, [*rows[0]])
        writer.writeheader()
        writer.writerows(row | {"label": Path(row["path"]).name[:3]} for row in rows)
    later = json.loads(cli(*command, "--json").stdout)
    assert len({each["path"] for each in later} - {row["path"] for row in rows}) == 12
    assert labels_in(photos.with_name("photos-labels.csv")).keys() == {row["path"] for row in rows}
    assert visit(photos).client.get("/accuracy").json["images"] == 2


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["nowhere", "--classes", "a,b"], "There is no folder 'nowhere'"),
        (["photos/day 0"], "name its classes, as in --classes cat,dog"),
        (["photos", "--classes", "cat,Cat"], "At least two classes"),
        (["photos", "--classes", "cat,n/a"], "reads 'n/a' as no label"),
        (["photos", "--classes", "a,b", "--labels", "a.xlsx"], "ends in .csv"),
        (["photos", "--classes", "a,b", "--next", "0"], "Ask for 1 to 1,000"),
        (["photos", "--classes", "a,b", "--json"], "--json belongs to --next"),
        (["photos", "--classes", "a,b", "--set", "lr=1"], "lr has no effect on labelling"),
    ],
)
def test_bad_input_is_named_before_any_model_loads(photos, cli, arguments, cause):
    assert cause in cli("label", *arguments, status=2).stderr


def test_another_table_is_not_taken_for_the_file_of_labels(photos, visit, tmp_path):
    (file := tmp_path / "harvest.csv").write_text("path,label,picked\nphotos/day 0/cat-0.png,cat,Monday\n")
    with pytest.raises(InputError, match="its column 'picked' has other words"):
        visit(photos, labels=file)


@pytest.mark.usefixtures("in_process", "rough_probe")
def test_a_classifier_is_tested_on_the_random_labels_learns_from_the_rest_and_sorts_them(
    photos, visit, cli, clip_name, tmp_path
):
    page = visit(photos)
    for _ in range(3):
        page.say(page.cards())
    page.say(page.cards()[:1], lambda _: "(none)")
    data = ["--data", "photos-labels.csv", "--unlabelled", "photos", "--backbone", clip_name, "--trials", 1]
    printed = cli("search", "--space", "classifier", *data, "--out", "mine").stdout
    assert "Runs could also learn from 23 unlabelled images." in printed
    chosen = [row for row in page.rows() if row["picked"] == "chosen" and row["label"] != "(none)"]
    assert f"The labelling page chose {len(chosen)} of the images" in printed
    [listing] = Search.open(tmp_path / "mine").listings.values()
    assert {row["picked"] for row in page.rows() if row["path"] in listing.images} == {"random"}

    cli("predict", "mine", "photos", "--sort-into", "sorted", "--min-confidence", 0, "--false-alarms", 0)
    assert {path.relative_to(tmp_path / "sorted").as_posix() for path in tmp_path.glob("sorted/*/*")} == {
        f"{path.name[:3]}/{path.name}" for path in photos.rglob("*.png")
    }
    shutil.rmtree(photos)
    assert (
        pretune.load_prompt(tmp_path / "mine").predict([tiny.write_picture(tmp_path / "new.png", 1)])[0].label == "dog"
    )


def test_rows_never_pass_to_another_folders_namesakes_and_subfolders_never_become_labels(photos, visit, tmp_path):
    page = visit(photos, labels=(file := tmp_path / "l.csv"))
    page.say(page.cards())
    file.write_text(file.read_text().replace("chosen", "given", 1))
    before, other = page.rows(), visit(photos.rename(tmp_path / "other"), labels=file)
    assert other.say(other.cards()[:1]).json["answered"] == 1
    assert other.rows()[:-1] == before


def test_a_reviewed_table_keeps_its_other_columns_and_labels_that_look_like_formulas(photos, visit, tmp_path):
    rows = [
        f"{path.relative_to(tmp_path)},{'+-'[path.name < 'd']}ve,p{path.stem[4:]}" for path in photos.rglob("*.png")
    ]
    (table := tmp_path / "scans.csv").write_text("\n".join(["path,label,patient", *rows]))
    before = labels_in(table)
    for labels in (None, table):
        page = visit(table, None, labels)
        page.say([{"image": 0}], lambda _: before[page.session.encoding.images[0].location], is_reviewed=True)  # noqa: B023
        assert labels_in(page.session.file.path) == before
        assert len({row["patient"] for row in page.rows()}) == 20


def test_the_labels_of_a_linked_folder_lie_beside_the_link(photos, visit, tmp_path):
    (tmp_path / "mine").symlink_to(photos)
    page = visit(tmp_path / "mine")
    page.say(page.cards())
    assert len(labels_in(tmp_path / "mine-labels.csv")) == 12


def test_a_long_video_is_cut_where_its_scene_changes_and_a_burst_is_not():
    scenes = torch.eye(3)[[0] * 15 + [1] * 15 + [0, 1, 2]]
    groups = encoding.with_videos_cut(np.array([0] * 30 + [30] * 3), Pool(scenes, {}))
    assert groups.tolist() == [0] * 15 + [15] * 15 + [30] * 3
