"""Pixels and hidden states on disk: each computed once, announced beforehand, and listed by `pretune cache`."""

import json
import pickle
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest

from pretune.cache import cache_folder
from pretune.config.request import load_definition
from pretune.errors import InputError
from pretune.observer import Observer
from pretune.search.preparation import Inputs
from pretune.training.trainer import Trainer

VIEWS = 2 * 3 * 4 + 6 * 2 + 6 * 3
STATE_BYTES, PIXEL_BYTES = 5 * 48 * 4, 3 * 16 * 16


class Notes(Observer):
    def __init__(self):
        self.notes = []

    def note(self, text):
        self.notes.append(text)


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("PRETUNE_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def layers_run(deep_clip):
    """Counts the images that pass each of the library's layers."""
    counts, hooks = Counter(), []
    for depth, layer in enumerate(deep_clip.image.blocks.layers, 1):
        hooks.append(layer.register_forward_pre_hook(lambda _, x, at=depth: counts.update({at: len(x[0])})))
    yield counts
    for hook in hooks:
        hook.remove()


@pytest.fixture
def inputs_of(deep_clip, images):
    def inputs_of(observer=None, space=None, **given):
        small = {"data": images, "backbone": deep_clip.identity.name, "shots": 4, "val_shots": 2, "test_shots": 3}
        definition = load_definition(space, small | {"views": 2, "epochs": 2} | given, searching=bool(space))
        return Inputs(definition, observer or Observer()).first

    return inputs_of


def task_of(inputs):
    draw = inputs.definition.settings.draws[0]
    [task] = inputs.tasks([draw])[draw].values()
    return task


def test_one_pass_fills_every_form_goes_no_deeper_than_needed_and_is_never_repeated(inputs_of, layers_run):
    def passes(**given):
        inputs = inputs_of(**given)
        layers_run.clear()
        task = task_of(inputs)
        params = inputs.fill(inputs.definition.registry.configure(inputs.definition.space.fixed))
        found = [layers_run[depth] - 3 for depth in (1, 2, 3)]  # one image is timed in three passes
        layers_run.clear()
        trainer = Trainer(params, task, inputs.backbone.text, 1)
        trainer.finish(trainer.advance())
        assert not layers_run
        return found

    assert passes(method="skip_tuning", tuning_from=2) == [VIEWS, 0, 0]
    assert passes(method="mmrl", tuning_from=3, augment="reference") == [VIEWS] * 3
    assert (
        passes(method="mmrl", tuning_from=2, augment="reference")
        == passes(method="lora", steps_per_shot=1)
        == [0, 0, 0]
    )


def test_a_range_of_first_layers_is_announced_kept_listed_and_cleared(inputs_of, cli):
    given = {"space": "pre", "tuning": "lora", "tuning_from": {"low": 1, "high": 3}}
    observer = Notes()
    task = task_of(inputs_of(observer, **given))
    assert f"Pixels and hidden states need 1 MB in {cache_folder()}, which has" in "".join(observer.notes)
    assert len(pickle.dumps(task.test)) < 18 * STATE_BYTES
    assert isinstance(np.asarray(task.test.views[0].hidden[2][0]).base, np.memmap)

    listed = [each for each in json.loads(cli("cache", "--json").stdout) if not each["path"].endswith(".sqlite")]
    assert [(each["holds"][:20], each["entries"], each["bytes"]) for each in listed] == [
        ("states after layer 1", VIEWS, VIEWS * STATE_BYTES),
        ("states after layer 2", VIEWS, VIEWS * STATE_BYTES),
        ("decoded pixels", VIEWS, VIEWS * PIXEL_BYTES),
    ]
    task_of(inputs_of(again := Notes(), **given))
    assert not any("hidden states" in note for note in again.notes)

    (cache_folder() / "pixels-v2").mkdir()
    cli("cache", "--clear")
    assert [path.name for path in cache_folder().iterdir()] == ["pixels-v2"]
    with pytest.raises(OSError, match="left the cache while it was in use"):
        np.asarray(task.test.views[0].pixels[0])


def test_what_the_confirmation_could_not_fit_is_refused_before_any_image_is_encoded(inputs_of, layers_run, monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=1.2 * VIEWS * STATE_BYTES))
    given = {"space": "pre", "tuning": "lora", "tuning_from": 2}
    inputs = inputs_of(confirm=True, **given)
    layers_run.clear()
    with pytest.raises(InputError, match=r"need 1 MB in .* Set PRETUNE_CACHE to a larger disk"):
        task_of(inputs)
    assert not layers_run
    task_of(inputs_of(**given))


def test_a_file_that_was_cut_short_is_computed_again(inputs_of):
    given = {"method": "mmrl", "tuning_from": 2}
    stored = task_of(inputs_of(**given)).val.views[0].hidden[1][0]
    whole = np.array(stored)
    stored.path_in(cache_folder()).write_bytes(b"cut")
    task_of(inputs_of(**given))
    np.testing.assert_allclose(stored, whole, atol=1e-5)
