"""Trials that share a pass through the text tower, and networks for lone tokens: both only save time."""

import copy
import math
from pathlib import Path

import pytest
import torch
from watching import Spy

from pretune.config.request import load_definition
from pretune.model.prompt import Prompt
from pretune.parts.core.registry import BUILT_IN
from pretune.results import DivergedError
from pretune.search import driver
from pretune.training.sharing import SharedPasses, side_by_side
from pretune.training.trainer import Trainer
from pretune.training.workers import InProcessExecutor

pytestmark = pytest.mark.usefixtures("without_onednn")

MIXED = [
    {"encoder": "transformer", "context_length": 16, "dropout": 0.3, "lr": 0.005},
    {
        "encoder": "mlp",
        "context_length": 2,
        "class_position": "middle",
        "batch_size": 4,
        "optimizer": "adamw",
        "lr": 1e-3,
    },
    {"method": "kgcoop", "init": "random", "class_position": "front", "head": "dept", "label_smoothing": 0.1},
    {"method": "pre", "shared": False, "batch_size": 24, "balance": True},
    {"method": "cocoop"},
]


def whole(trainer, *, shares):
    try:
        while not trainer.finished:
            yield from trainer.advancing(validate=True, shares=shares)
    except DivergedError:
        return None
    return trainer.prompt().tensors["context"]


@pytest.mark.parametrize("source", ["clip", "siglip"])
def test_each_trains_as_it_would_alone_even_beside_one_that_diverges(request, make_trainer, ten, source):
    backbone = request.getfixturevalue(source)
    passes = SharedPasses(backbone.text)

    def trainers():
        return [make_trainer(backbone, data=ten, seed=seed, **given) for seed, given in enumerate(MIXED)]

    starts = [each.prompt().tensors["context"] for each in trainers()]
    alone = [passes.finish(whole(each, shares=False)) for each in trainers()]
    poisoned = make_trainer(backbone, data=ten)
    poisoned.model.context.data.fill_(math.nan)
    lost, *together = passes.finish(side_by_side([whole(each, shares=True) for each in (poisoned, *trainers())]))
    assert lost is None
    for start, expected, found in zip(starts, alone, together, strict=True):
        assert (found - expected).norm() < 2e-3 * (expected - start).norm()


@pytest.mark.parametrize(
    "given",
    [
        {"method": "maple"},
        {"depth": 2},
        {"method": "prograd"},
        {"method": "tcp"},
        {"method": "lora"},
        {"method": "gda"},
    ],
)
def test_what_needs_more_than_one_context_in_the_tower_does_not_share(given):
    assert not BUILT_IN.can_share(BUILT_IN.configure(given))
    assert BUILT_IN.can_share(BUILT_IN.configure({"method": "kgcoop", "head": "gda", "blend": True}))


@pytest.mark.parametrize("given", [{"encoder": "transformer", "dropout": 0.2}, {"encoder": "bilstm"}], ids=str)
def test_lone_tokens_train_as_separate_networks_do_and_resume_exactly(make_trainer, monkeypatch, given):
    given = given | {"shared": False, "epochs": 6, "weight_decay": 0.05, "lr": 0.01}
    light, resumed = make_trainer(**given), make_trainer(**given)
    monkeypatch.setattr("pretune.parts.encoders._MOST_LONE_STEPS", 0)
    dense = make_trainer(**given)
    assert type(light.model.encoder) is not type(dense.model.encoder)
    start = dense.prompt().tensors["context"]
    for epoch in range(6):
        if epoch == 3:
            resumed.restore(copy.deepcopy(light.save()))
        points = [each.advance() for each in (light, dense, *[resumed] * (epoch >= 3))]
    found, expected, again = (each.prompt().tensors["context"] for each in (light, dense, resumed))
    assert (found - expected).norm() < 1e-3 * (expected - start).norm()
    assert torch.equal(again, found)
    assert len({each.finish(points[0]).trainable_parameters for each in (light, dense)}) == 1


@pytest.fixture
def search(clip_name, images, tracking_uri, tmp_path_factory, monkeypatch):
    """Each result also has the numbers of runs in the passes that were shared."""
    take = SharedPasses.take

    def search(**overrides):
        sizes, spy = [], Spy()
        monkeypatch.setattr(SharedPasses, "take", lambda self, steps: (sizes.append(len(steps)), take(self, steps)))
        given = {"data": images, "backbone": clip_name, "epochs": 6, "views": 1, "trials": 8, "sampler": "random"}
        definition = load_definition("pre", given | {"encoder": "mlp", "lr": [0.002, 0.02]} | overrides)
        result = driver.search(
            definition, tmp_path_factory.mktemp("out"), tracking_uri, spy, executor=InProcessExecutor(gpu=False)
        )
        return result, sizes, spy

    return search


def context(run):
    return Prompt.load(Path(run.prompt)).tensors["context"]


def test_a_search_refills_its_places_and_finds_what_it_would_without_sharing(search):
    (shared, sizes, _), (apart, none, _) = search(asha=False), search(asha=False, share_passes="none")
    assert (set(sizes), none) == ({4}, [])
    for ours, theirs in zip(shared.trials, apart.trials, strict=True):
        assert ours.params == theirs.params
        torch.testing.assert_close(context(ours), context(theirs), atol=1e-4, rtol=0)
    assert torch.equal(context(shared.baselines[-1]), context(apart.baselines[-1]))

    pruned, sizes, _ = search(trials=12)
    assert {run.state for run in pruned.trials} == {"complete", "pruned"}
    assert sum(sizes) == sum(run.epochs for run in pruned.trials)
    assert sizes == sorted(sizes, reverse=True), "a place stays empty only once no trial is left"


def test_what_must_repeat_exactly_runs_alone_unless_the_user_says_otherwise(search):
    grid = {"sampler": "grid", "shared": True, "residual": True, "bottleneck": 8, "context_length": 4}
    assert search(**grid)[1] == []
    assert max(search(**grid, share_passes="all")[1]) > 1
    assert search(trials=4, concurrency=1)[1] == []
    result, sizes, _ = search(trials=4, asha=False, **{"confirm.top": 1, "confirm.seeds": 2})
    assert (len(result.confirmations), sum(sizes)) == (4, 4 * 6)


def test_an_error_fails_only_the_trial_that_raised_it(search, monkeypatch):
    loss = Trainer._loss

    def faulty(self, output, batch):
        if self.params["context_length"] == 8 and self.epoch == 3:
            raise RuntimeError("a slip")
        return loss(self, output, batch)

    monkeypatch.setattr(Trainer, "_loss", faulty)
    result, sizes, _ = search(asha=False)
    assert max(sizes) == 4
    assert {(run.params["context_length"] == 8, run.state) for run in result.trials} == {
        (True, "failed"),
        (False, "complete"),
    }


def test_passes_that_run_out_of_memory_shrink_and_fail_no_trial(search, monkeypatch):
    joined = SharedPasses._chunk_of

    def cramped(self, steps):
        if len(steps) > 2:
            raise RuntimeError("CUDA error: out of memory")
        return joined(self, steps)

    monkeypatch.setattr(SharedPasses, "_chunk_of", cramped)
    result, sizes, _ = search(asha=False)
    assert ({run.state for run in result.trials}, sizes.count(4), max(sizes[1:])) == ({"complete"}, 1, 2)


def test_a_trial_that_cannot_share_waits_for_a_shift_of_its_own(search):
    result, sizes, _ = search(asha=False, fusion=["none", "add"])
    plain = [run for run in result.trials if run.params["fusion"] == "none"]
    assert ({run.state for run in result.trials}, 0 < len(plain) < 8) == ({"complete"}, True)
    assert sum(sizes) == 6 * len(plain)
