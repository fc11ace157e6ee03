"""The published benchmarks: their layouts, their draws, and downloads from a server on loopback."""

import hashlib
import io
import json
import shutil
import tarfile
import threading
import zipfile
from dataclasses import replace
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
import tiny
from PIL import Image

from pretune.backbone.names import BackboneIdentity
from pretune.data import benchmarks
from pretune.data.benchmarks import BENCHMARKS, Download
from pretune.data.benchmarks.download import download_benchmark
from pretune.data.dataset import SPLITS, UNGROUPED
from pretune.data.sources import load_dataset
from pretune.errors import InputError
from pretune.training.task import provenance

SYNSETS = {f"n{index:08}": f"bird, kind {index}" for index in range(12)}

# Written out again, so that a slip in the catalogue shows.
WITH_SPLIT_FILE = {
    "caltech101": ("caltech-101/101_ObjectCategories", "Caltech101", "a photo of a {}."),
    "oxford_pets": ("oxford_pets/images", "OxfordPets", "a photo of a {}, a type of pet."),
    "stanford_cars": ("stanford_cars", "StanfordCars", "a photo of a {}."),
    "oxford_flowers": ("oxford_flowers/jpg", "OxfordFlowers", "a photo of a {}, a type of flower."),
    "food101": ("food-101/images", "Food101", "a photo of {}, a type of food."),
    "sun397": ("sun397/SUN397", "SUN397", "a photo of a {}."),
    "dtd": ("dtd/images", "DescribableTextures", "{} texture."),
    "eurosat": ("eurosat/2750", "EuroSAT", "a centered satellite photo of {}."),
    "ucf101": ("ucf101/UCF-101-midframes", "UCF101", "a photo of a person doing {}."),
}


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("PRETUNE_DATA", str(tmp_path / "DATA"))
    return tmp_path / "DATA"


def install(images, home, name):
    root, title, _ = WITH_SPLIT_FILE[name]
    shutil.copytree(images / "images", home / root)
    shutil.copy(images / "split.json", home / root.split("/")[0] / f"split_zhou_{title}.json")
    return home / root


def write_class_names(folder):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "classnames.txt").write_text("".join(f"{synset} {name}\r\n" for synset, name in SYNSETS.items()))


@pytest.mark.parametrize("name", WITH_SPLIT_FILE)
def test_a_coop_folder_is_read_by_name_and_by_path(images, home, look, name):
    with pytest.raises(InputError, match=r"(?s)Set PRETUNE_DATA.*put these in place.*split_zhou"):
        load_dataset(name)
    install(images, home, name)
    found = look(name, shots=8)
    assert (found.errors, found.warnings, found.notes) == ([], [], [])
    assert (found.selection.dataset.template, found.selection.published) == (WITH_SPLIT_FILE[name][2], False)
    assert load_dataset(str(BENCHMARKS[name].home())) == replace(found.selection.dataset, grouping=UNGROUPED)


def test_aircraft_takes_its_order_from_the_variants(home):
    folder, variants = home / "fgvc_aircraft", ["F/A-18", "707-320", "Cessna 172"]
    (folder / "images").mkdir(parents=True)
    (folder / "variants.txt").write_text("\n".join(variants) + "\n")
    for number, split in enumerate(SPLITS):
        (folder / f"images_variant_{split}.txt").write_text(f"0{number}1 Cessna 172\n0{number}2 F/A-18\n")
    dataset = load_dataset("fgvc_aircraft")
    assert (dataset.classes, dataset.template) == (variants, "a photo of a {}, a type of aircraft.")
    assert [(each.location, each.label) for each in dataset.val] == [
        (f"{folder}/images/011.jpg", 2),
        (f"{folder}/images/012.jpg", 0),
    ]
    assert load_dataset(str(folder)) == dataset


@pytest.mark.parametrize(("shots", "counts"), [(3, (12, 16, 8)), (8, (32, 8, 8)), ("all", (32, 8, 8))])
def test_imagenet_validates_on_undrawn_training_images(home, look, shots, counts):
    write_class_names(home / "imagenet")
    for split, size in (("train", 10), ("val", 2)):
        tiny.write_folders(home / "imagenet/images" / split, dict.fromkeys([*SYNSETS][:4], size), prefix=split)
    selection = look("imagenet", shots=shots, val_shots=4).selection
    train, val, test = ({each.example.name for each in getattr(selection, split)} for split in SPLITS)
    assert selection.classes.names == [*SYNSETS.values()][:4]
    assert (len(train), len(val), len(test)) == counts
    assert not train & val
    assert {name.split("/")[0] for name in train | val} == {"train"}
    assert {name.split("/")[0] for name in test} == {"val"}


@pytest.mark.parametrize(
    ("name", "root", "folders", "labels"),
    [
        ("imagenetv2", "imagenetv2/imagenetv2-matched-frequency-format-val", map(str, range(12)), range(12)),
        ("imagenet_sketch", "imagenet-sketch/images", SYNSETS, range(12)),
        ("imagenet_a", "imagenet-adversarial/imagenet-a", [*SYNSETS][1::5], [1, 6, 11]),
        ("imagenet_r", "imagenet-rendition/imagenet-r", [*SYNSETS][2::5], [2, 7]),
    ],
)
def test_imagenets_variants_are_test_sets_of_the_classes_they_hold(home, look, name, root, folders, labels):
    folders = list(folders)
    tiny.write_folders(home / root, dict.fromkeys(folders, 1))
    (home / root / "README.txt").write_text("")
    write_class_names(home / ("imagenet" if name == "imagenet_r" else root.split("/")[0]))
    dataset = load_dataset(name)
    assert {each.name: dataset.classes[each.label] for each in dataset.test} == {
        f"{folder}/0.png": f"bird, kind {label}" for folder, label in zip(folders, labels, strict=True)
    }
    assert len(dataset.classes) == len(folders)
    assert "give this to pretune evaluate" in look(name).errors[0]


def test_only_a_benchmark_keeps_sideways_photos_and_duplicates(images_copy, home, look, clip, make_task):
    file, exif = images_copy / "images/0/14.png", Image.Exif()
    exif[0x0112] = 6
    upright = make_task(clip, images_copy).test.views[0].features[0]
    Image.open(file).transpose(Image.Transpose.ROTATE_90).save(file, exif=exif)
    shutil.copy(file, images_copy / "images/0/0.png")
    install(images_copy, home, "dtd")
    assert make_task(clip, images_copy).test.views[0].features[0] == pytest.approx(upright, abs=1e-5)
    assert make_task(clip, "dtd").test.views[0].features[0] != pytest.approx(upright, abs=1e-3)
    assert (len(look(images_copy).selection.train), len(look("dtd").selection.train)) == (47, 48)


def test_a_result_is_marked_unless_its_split_and_backbone_are_the_published_ones(images, home, look, monkeypatch):
    root = install(images, home, "dtd")
    digest = hashlib.sha256((images / "split.json").read_bytes()).hexdigest()
    monkeypatch.setitem(BENCHMARKS, "dtd", replace(BENCHMARKS["dtd"], sizes=[48, 36, 36], listing_sha256=digest))

    def remarks(backbone="ViT-B-16:openai", **settings):
        return " ".join(provenance(look("dtd", **settings).selection, BackboneIdentity(backbone, "")).remarks())

    assert remarks() == remarks(base_classes="all") == remarks(shots=1, seed=3) == ""
    assert "Not the published backbone" in remarks("ViT-B-32:openai")
    for settings in ({"test_shots": 1}, {"base_classes": ["dog", "cat"]}, {"class_names": {"cat": "kitten"}}):
        assert "Not the published split," in remarks(**settings)
    (root / "0/0.png").unlink()
    assert "left out: 1. Not the published split" in remarks(skip_broken=True)
    listing = home / "dtd" / BENCHMARKS["dtd"].listing
    listing.write_text(listing.read_text().replace("cat", "lynx"))
    assert not load_dataset("dtd").published


@pytest.mark.parametrize(("seed", "golden"), [(1, "a740c70ae557"), (2, "046e3ee0d9e0"), (3, "81d68c5b9349")])
def test_the_draw_on_the_published_eurosat_split_is_coops(real_data, home, cli, seed, golden):
    (home / "eurosat").mkdir(parents=True)
    split = json.loads((real_data / "splits/split_zhou_EuroSAT.json").read_text())
    (home / "eurosat/split_zhou_EuroSAT.json").write_text(json.dumps(split))
    shown = json.loads(
        cli("data", "eurosat", "--set", "val_shots=4", "--set", f"seed={seed}", "--json", status=2).stdout
    )
    assert hashlib.sha256("\n".join(shown["train"] + shown["val"]).encode()).hexdigest()[:12] == golden
    assert (shown["base"][-1], shown["new"][0], shown["published_split"]) == (
        "Industrial Buildings",
        "Pasture Land",
        True,
    )
    assert shown["problems"][0].startswith("None of the images can be read")


class Handler(SimpleHTTPRequestHandler):
    def log_message(self, *arguments):
        self.server.requests.append(self.path)

    def copyfile(self, source, output):
        output.write(source.read(100 if "dropped" in self.path else -1))


def tar(members):
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w:gz") as archive:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            if isinstance(content, str):
                member.type, member.linkname, content = tarfile.SYMTYPE, content, b""
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return file.getvalue()


def zipped(members):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return file.getvalue()


@pytest.fixture
def pictures(images):
    return {f"set/pictures/{file.parent.name}/{file.name}": file.read_bytes() for file in images.glob("images/*/*")}


@pytest.fixture
def server(tmp_path, monkeypatch):
    (tmp_path / "served").mkdir()
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path / "served")) as server:
        server.requests, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        monkeypatch.setattr(benchmarks, "_SPLIT_FILES_URL", server.url)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield server
        server.shutdown()


@pytest.fixture
def offer(server, images, home, tmp_path):
    """Serve an archive and a split file, and return DTD with these as its sources."""

    def offer(name, content, member="set/pictures"):
        split = (images / "split.json").read_bytes()
        (tmp_path / "served" / name).write_bytes(content)
        (tmp_path / "served" / BENCHMARKS["dtd"].listing).write_bytes(split)
        archive = Download(f"{server.url}/{name}", hashlib.sha256(content).hexdigest(), {member: "images"})
        return replace(BENCHMARKS["dtd"], archive=archive, listing_sha256=hashlib.sha256(split).hexdigest())

    return offer


def fetch(benchmark):
    steps = []
    download_benchmark(benchmark, lambda *step: steps.append(step))
    return steps


@pytest.mark.parametrize("form", ["tar", "zip", "nested"])
def test_a_download_gives_usable_data_and_is_not_repeated(offer, server, pictures, home, look, form):
    name, content, member = {
        "tar": ("a.tgz", tar(pictures), "set/pictures"),
        "zip": ("a.zip", zipped(pictures), "set/pictures"),
        "nested": ("a.zip", zipped({"outer/inner.tar.gz": tar(pictures)}), "outer/inner.tar.gz/set/pictures"),
    }[form]
    benchmark = offer(name, content, member)
    assert (f"Downloading {name}", len(content), len(content)) in fetch(benchmark)
    assert sorted(path.name for path in (home / "dtd").iterdir()) == ["images", benchmark.listing]
    assert (look("dtd").errors, len(look("dtd").selection.test)) == ([], 36)
    assert (fetch(benchmark), len(server.requests)) == ([], 2)


def test_an_archive_that_was_fetched_by_hand_is_used_and_kept(offer, server, pictures, home, tmp_path):
    benchmark = offer("a.tgz", tar(pictures))
    (home / "dtd").mkdir(parents=True)
    shutil.move(tmp_path / "served/a.tgz", home / "dtd")
    fetch(benchmark)
    assert (home / "dtd/images/0/0.png").is_file()
    assert (home / "dtd/a.tgz").is_file()


@pytest.mark.parametrize(
    ("name", "fault", "message"),
    [
        ("a.tgz", lambda file: file.write_bytes(b"<html>"), "has the SHA-256"),
        ("a.tgz", lambda file: file.unlink(), r"could not be downloaded: .*save that file as .*dtd/a\.tgz"),
        ("dropped.tgz", lambda file: None, "the connection closed"),
    ],
)
def test_a_failed_download_leaves_nothing_half_done(offer, pictures, home, tmp_path, name, fault, message):
    benchmark = offer(name, tar(pictures))
    fault(tmp_path / "served" / name)
    with pytest.raises(InputError, match=message):
        fetch(benchmark)
    assert [path.name for path in (home / "dtd").iterdir()] == [benchmark.listing]


def test_an_archive_cannot_write_outside_its_folder(offer, pictures, home, tmp_path):
    for members in ({"../../../../escaped": b"x"}, {"link": str(tmp_path), "link/escaped": b"x"}):
        with pytest.raises(InputError, match="could not be put into"):
            fetch(offer("a.tgz", tar(pictures | members)))
    fetch(offer("a.zip", zipped(pictures | {"../../../../escaped": b"x", f"{tmp_path}/escaped": b"x"})))
    assert list(tmp_path.rglob("escaped")) == []


def test_without_a_source_it_says_what_to_put_where(cli, home):
    error = cli("data", "imagenet", "--download", status=2).stderr
    assert f"{home}/imagenet/images: ILSVRC 2012's" in error
    assert f"{home}/imagenet/classnames.txt: from" in error
    assert "--download" not in error


def test_a_split_file_without_a_checksum_must_at_least_be_one(offer, pictures, home, tmp_path):
    benchmark = replace(offer("a.tgz", tar(pictures)), listing_sha256=None)
    served = tmp_path / "served" / benchmark.listing
    sound = served.read_bytes()
    served.write_text("<html>Sign in</html>")
    with pytest.raises(InputError, match="is not a split file"):
        fetch(benchmark)
    served.write_bytes(sound)
    (home / "dtd/.pretune-download-killed").mkdir()
    fetch(benchmark)
    assert sorted(path.name for path in (home / "dtd").iterdir()) == ["images", benchmark.listing]
