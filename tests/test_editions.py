"""A search goes on with the definition that it began with, however the shipped spaces have changed since."""

import json
import shlex
import shutil
from pathlib import Path

import pytest

from pretune.cluster.submission import JobSubmission
from pretune.config.editions import EARLIER, EDITION, heading_for
from pretune.config.layers import SHIPPED, shipped_files
from pretune.config.spec import earlier_specs, load_spec
from pretune.errors import InputError
from pretune.runs.records import UNSTATED_SETTINGS
from pretune.search.resuming import find_search

STORED = Path(__file__).parent / "stored"
SIGLIP = "hf-hub:google/siglip-base-patch16-224"

# As each release printed them: the end of the default folder, which is a hash of the definition, and the trials.
RELEASED = {
    1: {
        "anchor": ("b47d03", 16),
        "classifier": ("678827", 8),
        "deep": ("2ba8ef", 24),
        "encoders": ("2ce42e", 12),
        "eurosat": ("b1050b", 128),
        "fusion": ("15aea9", 32),
        "methods": ("3f9705", 24),
        "paper": ("542769", 64),
        "tables/common": ("f9666e", 3),
        "tables/context-length": ("c1f3f8", 9),
        "tables/encoders": ("ebbf26", 9),
        "tables/fusion": ("9e66ee", 18),
        "tables/init": ("e11c1c", 6),
        "tables/main": ("7a7832", 12),
        "tables/residual": ("eabe9a", 18),
        "tables/sharing": ("da3cd4", 18),
        "tables/shots": ("8a662a", 36),
        "tables/single-layer": ("4aee0d", 9),
        "tables/transfer": ("6a1a8b", 6),
    }
}


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def begin(folder, edition=1):
    """Leave a manifest there. Only its edition matters in finding it."""
    folder.mkdir(parents=True)
    manifest = json.loads((STORED / "search-v1/search.json").read_text())
    (folder / "search.json").write_text(json.dumps(manifest | ({"edition": edition} if edition > 1 else {})))
    return folder


@pytest.mark.parametrize("edition", range(1, EDITION))
def test_every_released_definition_is_kept(edition):
    specs = {name: load_spec(name, {}, edition=edition) for name in RELEASED[edition]}
    found = {name: (spec.default_folder().name[-6:], spec.settings.trials) for name, spec in specs.items()}
    assert found == RELEASED[edition]


def test_every_shipped_space_is_on_clip_and_no_earlier_one_has_a_name():
    assert {load_spec(name, {}).settings.backbone for name in shipped_files()} == {"ViT-B-16:openai"}
    with pytest.raises(InputError, match="no search file"):
        load_spec("earlier/encoders.1", {})


@pytest.mark.parametrize(
    ("space", "name"),
    [
        ("encoders", "encoders-{}-2ce42e"),
        ("clone/encoders.yaml", "encoders-{}-2ce42e"),
        ("mine.yaml", "mine-{}-13b50c"),
    ],
)
def test_the_same_command_finds_its_earlier_default_folder_and_says_so(space, name):
    Path("mine.yaml").write_text("extends: encoders\nshots: 4")
    shutil.copytree(SHIPPED, "clone")
    today, new = find_search(space, {}, [])
    old = begin(Path("runs", name.format("digits-siglip-base-patch16-224")))
    spec, folder = find_search(space, {"trials": 13}, [])
    assert (folder, spec.settings.backbone, spec.settings.trials, spec.space.fixed["epochs"]) == (old, SIGLIP, 13, 12)
    assert "begun by an earlier release" in spec.notes[0]

    assert find_search(space, {}, [Path("elsewhere")]) == (today, Path("elsewhere"))
    begin(new, EDITION)
    spec, folder = find_search(space, {}, [])
    assert (spec.space, spec.edition, folder) == (today.space, EDITION, new)


@pytest.mark.parametrize("file", sorted(SHIPPED.rglob(f"{EARLIER}/*.yaml")), ids=lambda file: file.stem)
def test_an_earlier_definition_names_the_file_that_replaced_it(file):
    today = file.parent.parent / f"{file.stem.rpartition('.')[0]}.yaml"
    assert file.read_bytes().splitlines()[0] == heading_for(today.read_bytes())


def test_a_shipped_file_that_the_user_has_edited_is_taken_as_it_stands():
    begin(Path("runs/encoders-digits-siglip-base-patch16-224-2ce42e"))
    file = shutil.copytree(SHIPPED, Path("clone")) / "encoders.yaml"
    file.write_text(file.read_text().replace("shots: 16", "shots: 4"))
    spec, _ = find_search(file, {}, [])
    assert (spec.edition, spec.settings.shots) == (EDITION, 4)


def test_a_named_folder_or_its_copy_in_a_storage_decides_the_edition(tmp_path):
    begin(Path("old"))
    begin(Path("new"), EDITION)
    begin(Path("kept/lost"))
    found = [find_search("classifier", {"storage": "kept"}, [Path(name)])[0] for name in ("old", "new", "lost", "none")]
    assert [spec.edition for spec in found] == [1, EDITION, 1, EDITION]


def test_a_submitted_search_finds_the_earlier_default_folder_on_the_head(tmp_path):
    submission = JobSubmission.of(load_spec("anchor", {}), None, None, [], earlier_specs("anchor", {}))
    submission.runtime_env(tmp_path / "sent")
    outs = [Path(word.partition("=")[2]) for word in shlex.split(submission.command) if "out=" in word]
    assert find_search("sent/anchor.yaml", {}, outs)[1] == submission.out
    old = begin(Path("runs/anchor-digits-siglip-base-patch16-224-b47d03"))
    spec, folder = find_search("sent/anchor.yaml", {}, outs)
    assert (folder, spec.identity()) == (old, load_spec("anchor", {}, edition=1).identity() | UNSTATED_SETTINGS)
