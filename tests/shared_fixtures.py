"""The fixtures that test files share. `conftest.py` loads them wherever tests run."""

import functools
import os
import shutil
import signal
import sqlite3
import subprocess
import sys
import warnings
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import open_clip
import pytest
import sqlalchemy
import tiny
import torch
from hypothesis import settings
from PIL import Image

from pretune.backbone import loading
from pretune.backbone.compute import CPU
from pretune.backbone.loading import load_backbone
from pretune.cli import main
from pretune.cluster.connecting import local_ray
from pretune.cluster.executor import RayExecutor
from pretune.config.request import load_definition
from pretune.data.classes import plain
from pretune.features.needs import Needs
from pretune.features.reader import Reader
from pretune.features.texts import description_features
from pretune.observer import Observer
from pretune.parts.core.registry import BUILT_IN
from pretune.process import keep_freed_memory
from pretune.search.selecting import check_data
from pretune.tracking import store
from pretune.tracking.store import MLFLOW_ENVIRONMENT
from pretune.training.execution import Assignment
from pretune.training.task import build_task
from pretune.training.trainer import Trainer
from pretune.training.workers import InProcessExecutor

keep_freed_memory()
os.environ.update(MLFLOW_ENVIRONMENT)
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell makes its background jobs ignore it
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")

_SHARED_BACKBONES = set()


@sqlalchemy.event.listens_for(sqlalchemy.Engine, "connect")
def _never_wait_for_the_disk(connection, record):
    if isinstance(connection, sqlite3.Connection):
        connection.execute("PRAGMA synchronous = OFF")


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PRETUNE_CACHE", str(tmp_path_factory.mktemp("cache")))
        for name in ("PRETUNE_DATA", "PRETUNE_TRACKING_URI", "MLFLOW_TRACKING_URI", "MLFLOW_EXPERIMENT_NAME"):
            patch.delenv(name, raising=False)
        yield


@pytest.fixture(scope="session", autouse=True)
def _tiny_default_encoder(pytestconfig):
    """The hub's cache gets a tiny model at the pinned revision of the classifier's encoder, so none is downloaded."""
    if pytestconfig.option.markexpr != "weights":
        tiny.write_default_encoder(Path(os.environ["HF_HUB_CACHE"]))


@pytest.fixture(scope="session", autouse=True)
def _quick_loading():
    """Read CLIP's vocabulary once, and each shared backbone once. Each load still gets a fresh tokenizer."""
    load, load_once = loading._load_stock, functools.cache(loading._load_stock)

    def load_stock(name):
        if name not in _SHARED_BACKBONES:
            return load(name)
        stock = load_once(name)
        return replace(stock, text=replace(stock.text, tokenizer=replace(stock.text.tokenizer, encoded={})))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(open_clip.factory, "SimpleTokenizer", functools.cache(open_clip.SimpleTokenizer))
        patch.setattr(loading, "_load_stock", load_stock)
        yield


def _shared(name):
    """Mark a backbone as one whose files no test changes."""
    _SHARED_BACKBONES.add(name)
    return name


@pytest.fixture(scope="session", autouse=True)
def _one_empty_database(tmp_path_factory):
    """MLflow takes seconds to build its tables, so each process does that once."""
    create, empty = store.create, tmp_path_factory.mktemp("empty") / "mlflow.db"

    def copy(file):
        if not empty.exists():
            create(empty)
        file.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(empty, file)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(store, "create", copy)
        yield


@pytest.fixture
def without_onednn():
    """For tests that train much and are not about the products. On tiny matrices, oneDNN's calls take longer."""
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        yield


@pytest.fixture
def in_step(monkeypatch):
    """Workers wait for the driver after every epoch, so that a test can act at a certain one."""
    monkeypatch.setattr("pretune.search.queue.Assignment", functools.partial(Assignment, patience=0))


@pytest.fixture
def rough_probe(monkeypatch):
    """For searches that only need a probe to be there. `test_folds.py` fits the real one."""
    monkeypatch.setattr("pretune.features.logistic._MOST_STEPS", 15)


@pytest.fixture(scope="session")
def real_data():
    """A folder with a cut of EuroSAT in `eurosat/`, and its whole published split in `splits/`."""
    if not os.environ.get("PRETUNE_TEST_DATA"):
        pytest.skip("PRETUNE_TEST_DATA is not set")
    return Path(os.environ["PRETUNE_TEST_DATA"])


@pytest.fixture(scope="session")
def clip_name(tmp_path_factory):
    return _shared(tiny.write_open_clip(tmp_path_factory.mktemp("clip"), quick_gelu=True))


@pytest.fixture(scope="session")
def siglip_name(tmp_path_factory):
    return _shared(tiny.write_transformers_siglip(tmp_path_factory.mktemp("siglip")))


@pytest.fixture(scope="session")
def clip(clip_name):
    return load_backbone(clip_name)


@pytest.fixture(scope="session")
def siglip(siglip_name):
    return load_backbone(siglip_name)


@pytest.fixture(scope="session")
def images(tmp_path_factory):
    return tiny.write_images(tmp_path_factory.mktemp("colours"))


@pytest.fixture(scope="session")
def ten(tmp_path_factory):
    """Enough classes for folds of the base ones."""
    return tiny.write_images(tmp_path_factory.mktemp("data") / "ten", tiny.TEN_CLASSES)


@pytest.fixture(scope="module")
def module_ray(tmp_path_factory):
    """One Ray for all of a module's searches. It declares a GPU."""
    with local_ray(tmp_path_factory.mktemp("ray") / "ray.log", gpus=1):
        yield


@pytest.fixture
def in_process(monkeypatch):
    """Searches train here instead of on Ray, however they are started."""
    monkeypatch.setattr(RayExecutor, "run", InProcessExecutor(gpu=False).run)


@pytest.fixture(scope="session")
def tracking_uri(tmp_path_factory):
    """Creating a store takes seconds, so searches share one."""
    return f"sqlite:///{tmp_path_factory.mktemp('mlflow')}/shared.db"


@pytest.fixture
def images_copy(images, tmp_path):
    return shutil.copytree(images, tmp_path / "copy")


@pytest.fixture
def folders(tmp_path):
    """Class folders of 10 images each."""
    return tiny.write_folders(tmp_path / "folders", dict.fromkeys(["cat", "dog", "owl", "red_fox"], 10))


@pytest.fixture(scope="session")
def look():
    """Return what `pretune data` finds."""
    return lambda data, **settings: check_data(load_definition(None, {"data": data, **settings}), Observer())


@pytest.fixture(scope="session")
def deep_clip(tmp_path_factory):
    """Three layers in each tower, and three different widths."""
    folder = tmp_path_factory.mktemp("deep-clip")
    return load_backbone(
        _shared(tiny.write_open_clip(folder, vision={"layers": 3, "width": 48}, text={"layers": 3}, embed_dim=64))
    )


@pytest.fixture(scope="session")
def deep_siglip(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deep-siglip")
    return load_backbone(_shared(tiny.write_transformers_siglip(folder, layers=3, positions=48)))


@pytest.fixture(scope="session")
def make_task(images, look):
    def make(backbone, folder=images, needs=None, *, augment="light", views=2, resize="backbone", progress=None):
        selection = look(folder).accepted(Observer().note)
        selection = replace(selection, unlabelled=selection.val)
        reader = Reader(backbone.encoder, CPU, resize, 4, selection.dataset.benchmark)
        progress = progress or (lambda done, total: None)
        return build_task(
            selection,
            backbone,
            reader,
            needs or [Needs(features=True)],
            augment=augment,
            views=views,
            progress=progress,
        )

    return make


@pytest.fixture(scope="session")
def make_trainer(clip, make_task, images):
    tasks = {}

    def make(backbone=clip, *, seed=1, compute=CPU, data=images, registry=BUILT_IN, **given):
        params = registry.configure({"epochs": 3, "lr": 0.02, "batch_size": 8, **given})
        params = registry.fill(params, backbone.text.tokenizer, "a picture of {}.")
        needs = frozenset(registry.parts_of(params).needs())
        key = (backbone.identity, data, Needs.of_all(needs), frozenset(each.templates for each in needs))
        if key not in tasks:
            task = make_task(backbone, data, needs)
            sentences = {plain(name): [f"one {name} seen from far away"] for name in task.classes.names[1:]}
            tasks[key] = replace(task, described=description_features(sentences, backbone.text))
        return Trainer(params, tasks[key], backbone.text.to(compute), seed, registry)

    return make


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Run the real command in this process and an empty folder, and undo what it does to the process."""

    def run(*arguments, status=0):
        capsys.readouterr()
        with monkeypatch.context() as patch, warnings.catch_warnings():
            patch.chdir(tmp_path)
            patch.setattr(sys, "argv", ["pretune", *map(str, arguments)])
            patch.setattr(Image, "MAX_IMAGE_PIXELS", Image.MAX_IMAGE_PIXELS)
            patch.setattr("pretune.cli.signal", SimpleNamespace(Signals=[]))
            with pytest.raises(SystemExit) as ending:
                main()
        stdout, stderr = capsys.readouterr()
        assert ending.value.code == status, stderr
        return SimpleNamespace(stdout=stdout, stderr=stderr)

    return run


@pytest.fixture
def fresh_cli(tmp_path):
    """Run the real command in a fresh process and an empty folder."""

    def run(*arguments, status=0, **environment):
        done = subprocess.run(
            [sys.executable, "-m", "pretune", *map(str, arguments)],
            cwd=tmp_path,
            env=os.environ | environment,
            capture_output=True,
            text=True,
            timeout=300,
        )
        assert done.returncode == status, done.stderr
        assert "Traceback" not in done.stderr.replace("Tracebacks", "")
        return done

    return run
