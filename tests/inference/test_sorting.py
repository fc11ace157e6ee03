"""`predict --sort-into` puts each image into a folder, and harms no file."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pretune.errors import InputError
from pretune.inference.predictions import Prediction
from pretune.inference.sorting import Sorter, folder_names


@pytest.fixture
def sort(tmp_path):
    def run(images, *, links=False):
        """Each image is its path, its content, its confidence as a cat, and whether it is unknown."""
        rows = []
        for name, content, confidence, unknown in images:
            (path := tmp_path / name).parent.mkdir(exist_ok=True)
            path.write_text(content)
            rows.append((str(path), Prediction("cat", {}, True, confidence, unknown)))
        assert [*Sorter(tmp_path / "out", ["cat", "dog"], 0.6, links=links).passing(rows)] == rows
        found = (path for path in (tmp_path / "out").rglob("*") if path.is_file())
        return {path.relative_to(tmp_path / "out").as_posix(): path.read_text() for path in found}

    return run


@pytest.mark.parametrize("links", [False, True])
def test_the_unknown_and_the_doubtful_lie_apart_and_namesakes_both_stay(sort, tmp_path, links):
    images = [
        ("a/1.jpg", "a", 0.9, False),
        ("b/1.jpg", "b", 0.6, None),
        ("2.jpg", "c", 0.5, False),
        ("3.jpg", "d", 1, True),
    ]
    assert sort(images, links=links) == {
        "cat/1.jpg": "a",
        "cat/1-2.jpg": "b",
        "unsorted/doubtful/cat/2.jpg": "c",
        "unsorted/unknown/3.jpg": "d",
    }
    assert (tmp_path / "out/cat/1.jpg").is_symlink() == links
    assert (tmp_path / "a/1.jpg").read_text() == "a"


@pytest.mark.parametrize("links", [False, True])
def test_a_second_run_keeps_the_users_corrections_and_files_and_writes_through_no_link(sort, tmp_path, links):
    sort([("1.jpg", "a", 1, False)], links=links)
    (tmp_path / "out/cat").rename(tmp_path / "out/dog")
    (tmp_path / "out/cat").mkdir()
    (tmp_path / "out/cat/2.jpg").write_text("mine")
    (tmp_path / "out/cat/2-2.jpg").symlink_to(tmp_path / "gone.jpg")
    found = sort([("1.jpg", "a", 1, False), ("2.jpg", "b", 1, False)], links=links)
    assert found == {"dog/1.jpg": "a", "cat/2.jpg": "mine", "cat/2-3.jpg": "b"}
    assert not (tmp_path / "gone.jpg").exists()


@given(st.lists(st.text(min_size=1) | st.sampled_from(["..", "a/../b", "CON", "Cat", "cat", "unsorted"]), unique=True))
def test_every_class_gets_a_plain_folder_of_its_own(classes):
    names = [*folder_names(classes).values()]
    assert len({"unsorted", *map(str.casefold, names)}) == len(classes) + 1
    assert not any(name.startswith(".") or {*name} & {*"/\\:\0"} or name == "CON" for name in names)


def test_bad_flags_are_named(cli, tmp_path):
    assert "Add --sort-into DIR" in cli("predict", "p", "i", "--link", status=2).stderr
    with pytest.raises(InputError, match="For 80%, give"):
        Sorter(tmp_path, [], 80, links=False)
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="is not a folder"):
        Sorter(tmp_path / "file", [], 0.5, links=False)


def test_images_that_lie_in_the_folder_itself_are_sorted_once(tmp_path):
    (image := tmp_path / "1.jpg").write_text("a")
    for placed in (1, 0):
        sorter = Sorter(tmp_path, ["cat"], 0.6, links=False, sources=[tmp_path])
        [*sorter.passing([(str(image), Prediction("cat", {}, True, 1, False))])]
        assert (sorter.placed.total(), (tmp_path / "cat/1.jpg").read_text()) == (placed, "a")
