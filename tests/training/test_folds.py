"""Folds of the base classes, panels, the probe, and the settings that ask for them."""

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression

from pretune.backbone.compute import CPU
from pretune.config.request import load_definition
from pretune.errors import InputError
from pretune.features.logistic import fit_logistic
from pretune.observer import Observer
from pretune.parts.core.registry import BUILT_IN
from pretune.search.preparation import Inputs
from pretune.training import probe
from pretune.training.group import TrainerGroup
from pretune.training.task import folds_of
from pretune.training.trainer import Trainer


@pytest.fixture(scope="module")
def prepare(clip_name, ten):
    def prepare(**settings):
        definition = load_definition(None, {"data": ten, "backbone": clip_name, "epochs": 3, "views": 2} | settings)
        draw = definition.settings.draws[0]
        return Inputs(definition, Observer()).first.tasks([draw])[draw]

    return prepare


def test_each_base_class_is_held_out_once_and_keeps_its_own_images(prepare):
    task = prepare(select_on="base_folds")["ten"]
    folds = folds_of(task, 1)
    assert sorted(name for fold in folds for name in fold.classes.new) == sorted(task.classes.base)
    owners = {
        row.tobytes(): task.classes.names[label]
        for images, labels in [(task.val.views[0], task.val.labels), (task.plain_shots, task.train.labels)]
        for row, label in zip(images.features, labels, strict=True)
    }
    for fold in folds:
        kept = len(fold.classes.base)
        assert np.bincount(fold.train.labels).tolist() == [8] * kept
        assert np.bincount(fold.val.labels).tolist() == [6] * kept + [6 + 8] * (5 - kept)
        assert [owners[row.tobytes()] for row in fold.val.views[0].features] == [
            fold.classes.names[label] for label in fold.val.labels
        ]


@pytest.mark.parametrize("batch_size", [3, 8, 32, 100])
def test_folds_take_as_many_steps_as_the_refit(prepare, clip, monkeypatch, batch_size):
    steps, step = {}, Trainer.step

    def counted(trainer, *batch):
        steps[trainer] = steps.get(trainer, 0) + 1
        return step(trainer, *batch)

    monkeypatch.setattr(Trainer, "step", counted)
    params = BUILT_IN.configure({"batch_size": batch_size, "epochs": 2})
    group = TrainerGroup(params, prepare(select_on="base_folds"), clip.text, 1, fold_seed=1)
    while not group.finished:
        group.advance()
    assert [*steps.values()] == [2 * max(1, 40 // batch_size)] * 3


def test_a_panel_validates_when_asked_at_the_end_and_otherwise_seldom(prepare, clip):
    group = TrainerGroup(BUILT_IN.configure({"epochs": 12, "batch_size": 20}), prepare(), clip.text, 1)
    assert [point.epoch for point in (group.advance([3]) for _ in range(12)) if point.val] == [3, 5, 10, 12]


def test_the_probe_is_scikit_learns_balanced_logistic_regression():
    generator = np.random.default_rng(0)
    labels = np.repeat([0, 1, 2], [40, 10, 25])
    features = generator.normal(0, 1, (3, 6))[labels] + generator.normal(0, 1.5, (75, 6))
    padded = torch.tensor(np.pad(features, ((0, 0), (0, 1)), constant_values=1), dtype=torch.float32)
    [weight] = fit_logistic(padded, torch.tensor(labels), 3, [0.01])
    theirs = LogisticRegression(C=1 / (0.01 * 75), class_weight="balanced", tol=1e-8).fit(features, labels)
    assert (padded @ weight).softmax(dim=1).numpy() == pytest.approx(theirs.predict_proba(features), abs=2e-3)


def test_the_probe_learns_the_colours(prepare):
    result = probe.fit_probe(prepare(base_classes="all")["ten"], CPU)
    assert result.balanced.test > 30
    assert result.trainable_parameters == (24 + 1) * 10


def test_the_paper_protocol_validates_on_four_shots_at_most_and_has_a_view_for_each_epoch(prepare):
    for shots, validated in ((2, 2), (8, 4)):
        task = prepare(protocol="paper", views=None, shots=shots)["ten"]
        assert (len(task.train.views), set(np.bincount(task.val.labels))) == (3, {validated})
        assert (task.provenance.select_on, task.provenance.departures) == ("base_drift", [])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"seeds": [1, 2]}, "needs sampler: grid"),
        ({"shots": [1, 2]}, "a list needs sampler: grid"),
        ({"select_on": "none"}, "none needs sampler: grid"),
        ({"select_on": "base_folds", "base_classes": "all"}, "no new classes to stand in for"),
        ({"sampler": "grid", "lr": {"low": 0.1, "high": 0.2}}, "List the values"),
        ({"sampler": "grid", "epochs": {"low": 1, "high": 1000}, "seeds": [*range(101)]}, "over 100,000 runs"),
        ({"protocol": "paper", "val_shots": 16}, "protocol: paper fixes it at 4"),
        ({"protocol": "paper", "select_on": "val"}, "protocol: paper fixes it at base_drift"),
        ({"confirm.seeds": 1}, "confirm.seeds"),
    ],
)
def test_settings_that_contradict_each_other_are_refused(settings, message):
    with pytest.raises(InputError, match=message):
        load_definition(None, settings)


def test_too_few_base_classes_for_folds_are_refused(prepare, images):
    with pytest.raises(InputError, match="needs 4 base classes at least, and there are 3"):
        prepare(data=images, select_on="base_folds")


@pytest.mark.parametrize("name", ["anchor", "deep", "encoders", "pre", "eurosat", "fusion", "methods"])
def test_every_shipped_search_but_the_quick_one_confirms(name):
    assert load_definition(name, {}).settings.confirm == (name != "pre")
