import copy
import io
from itertools import combinations

import examples
import numpy as np
import open_clip
import pytest
import tiny
import torch
from torch.nn import functional

from pretune.backbone.compute import Compute
from pretune.model.prompt import Prompt
from pretune.parts.core.arguments import Towers
from pretune.parts.core.registry import BUILT_IN
from pretune.results import DivergedError, HalfResult, Score, objective, score
from pretune.training.evaluator import evaluate_half

FAMILIES = {part.family for part in BUILT_IN.parts} - {None}
ENCODERS = [part.name for part in BUILT_IN.parts if part.family == "encoder"]
EVERY_ENCODER = [{"encoder": encoder, "shared": shared} for encoder in ENCODERS for shared in (True, False)]


def run(trainer):
    while trainer.epoch < trainer.epochs - 1:
        trainer.advance(validate=False)
    return trainer.advance()


def trained(trainer):
    while not trainer.finished:
        trainer.advance(validate=False)
    return logits(trainer)


def logits(trainer):
    return torch.cat([*trainer.evaluator.scorer().logits(trainer.task.test.views[0])]).cpu()


@pytest.fixture(scope="module")
def uneven(tmp_path_factory):
    return tiny.write_folders(tmp_path_factory.mktemp("uneven"), {"cat": 32, "dog": 4, "fox": 12, "owl": 4, "yak": 4})


@pytest.mark.parametrize(
    ("given", "changes"),
    [
        *examples.changes(),
        ({"method": "coop"}, [{"method": "pre"}, {"method": "kgcoop"}]),
        ({"class_position": "middle"}, [{"class_position": "front"}]),
    ],
    ids=lambda value: str(value) if isinstance(value, dict) else "changed",
)
def test_every_parameter_changes_the_result(without_onednn, make_trainer, deep_clip, uneven, given, changes):
    before = trained(make_trainer(deep_clip, data=uneven, **given))
    assert torch.equal(before, trained(make_trainer(deep_clip, data=uneven, **given)))
    for change in (each for each in changes if "head_reads" not in each):  # which takes a further encoder
        assert (before - trained(make_trainer(deep_clip, data=uneven, **given | change))).abs().max() > 1e-4, change


@pytest.mark.parametrize("family", sorted(FAMILIES))
def test_no_two_parts_of_a_family_give_the_same_result(without_onednn, make_trainer, uneven, family):
    names = BUILT_IN.parameters[family].kind.names
    results = [trained(make_trainer(data=uneven, average=False, tuning_from=1, **{family: name})) for name in names]
    assert all((one - other).abs().max() > 1e-4 for one, other in combinations(results, 2))


def test_the_seed_changes_the_result_and_the_callers_random_numbers_are_left_alone(make_trainer):
    state = torch.get_rng_state()
    assert not torch.allclose(trained(make_trainer(seed=1)), trained(make_trainer(seed=2)))
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("given", EVERY_ENCODER, ids=str)
def test_every_encoder_weight_is_trained_and_saved(without_onednn, make_trainer, given, monkeypatch):
    """As separate networks. `test_sharing.py` holds the faster form for lone tokens against these."""
    monkeypatch.setattr("pretune.parts.encoders._MOST_LONE_STEPS", 0)
    trainer = make_trainer(weight_decay=0.0, **given)
    start = copy.deepcopy(trainer.model.state_dict())
    run(trainer)
    # A token that passes alone has no earlier state for the recurrent weights to act on.
    idle = [name for name in start if not given["shared"] and "weight_hh" in name]
    assert [name for name, weight in trainer.model.state_dict().items() if torch.equal(weight, start[name])] == idle
    assert len({name.split(".")[1] for name in start if name != "context"}) == (1 if given["shared"] else 4)

    other = make_trainer(seed=2, **given)
    other.restore(trainer.save())
    torch.testing.assert_close(other.model.state_dict(), trainer.model.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("given", [examples.switched_on(part) for part in BUILT_IN.parts], ids=str)
def test_a_restored_trainer_ends_as_an_uninterrupted_one(without_onednn, make_trainer, deep_clip, given):
    first, second = (make_trainer(deep_clip, epochs=5, **given) for _ in range(2))
    for _ in range(4):
        first.advance(validate=False)
    torch.save(first.save(), file := io.BytesIO())
    second.restore(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert torch.equal(trained(second), trained(first))


@pytest.mark.parametrize(
    ("lr", "epochs", "published"),
    [
        (0.002, 50, {1: 1e-5, 2: 2.0000e-3, 3: 1.9980e-3, 4: 1.9921e-3, 26: 1.0628e-3, 50: 7.8853e-6}),
        (0.0035, 5, {1: 1e-5, 2: 3.500e-3, 3: 3.166e-3, 4: 2.291e-3, 5: 1.209e-3}),
    ],
)
def test_the_optimiser_follows_the_published_schedule(make_trainer, lr, epochs, published):
    trainer, rates = make_trainer(lr=lr, epochs=epochs, batch_size=32), {}
    trainer.optimizer.register_step_pre_hook(lambda sgd, *_: rates.update({trainer.epoch: sgd.param_groups[0]["lr"]}))
    run(trainer)
    assert {epoch: rates[epoch] for epoch in published} == pytest.approx(published, rel=3e-4)


@pytest.mark.parametrize(("batch_size", "sizes"), [(10, [10, 10]), (24, [24]), (32, [24])])
def test_epochs_cycle_through_the_views_and_drop_a_short_last_batch(make_trainer, batch_size, sizes):
    trainer, batches = make_trainer(batch_size=batch_size), []
    trainer.step = lambda images, labels: batches.append(torch.tensor(images.features)) or torch.zeros(())
    run(trainer)
    assert [len(batch) for batch in batches] == sizes * 3
    for epoch, view in enumerate([0, 1, 0]):
        seen = {row.numpy().tobytes() for row in torch.cat(batches[epoch * len(sizes) :][: len(sizes)])}
        assert len(seen) == sum(sizes)
        assert seen <= {row.tobytes() for row in trainer.task.train.views[view].features}


def test_kgcoop_equals_a_plain_open_clip_loop(make_trainer, clip_name):
    trainer = make_trainer(method="kgcoop", batch_size=128, epochs=4)
    model, tokenizer = open_clip.create_model(clip_name).requires_grad_(False), open_clip.get_tokenizer(clip_name)
    names = [name.replace("_", " ") for name in tiny.CLASSES[:3]]
    teacher = model.encode_text(tokenizer([f"a picture of {name}." for name in names]))
    ids = tokenizer([f"a photo of a {name}." for name in names])
    context = model.token_embedding(ids[0, 1:5]).requires_grad_()
    model.token_embedding.register_forward_hook(
        lambda module, ids, words: torch.cat([words[:, :1], context.expand(3, -1, -1), words[:, 5:]], dim=1)
    )
    optimizer = torch.optim.SGD([context], momentum=0.9, weight_decay=5e-4)
    for epoch, rate in enumerate([1e-5, 0.02, 0.017071068, 0.01]):
        optimizer.param_groups[0]["lr"] = rate
        text = model.encode_text(ids, normalize=True)
        logits = model.logit_scale.exp() * torch.tensor(trainer.task.train.views[epoch % 2].features) @ text.T
        loss = functional.cross_entropy(logits, torch.tensor(trainer.task.train.labels))
        loss = loss + 8 * (1 - functional.cosine_similarity(text, teacher).mean())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        assert trainer.advance().loss == pytest.approx(loss.item(), abs=1e-4)
    torch.testing.assert_close(trainer.model.context, context)


@pytest.mark.parametrize("source", ["clip", "siglip"])
@pytest.mark.parametrize(
    "given", [{"method": "zeroshot"}, {"class_position": "middle", "context_length": 3}, *EVERY_ENCODER], ids=str
)
def test_the_folded_prompt_gives_the_trained_models_logits(
    without_onednn, request, make_trainer, source, given, tmp_path
):
    backbone = request.getfixturevalue(source)
    tower, trainer = backbone.text, make_trainer(backbone, **given)
    run(trainer)
    (tmp_path / "prompt").write_bytes(trainer.prompt().to_bytes())
    prompt, names = Prompt.load(tmp_path / "prompt"), [*tiny.CLASSES, "fox"]
    sentences = BUILT_IN.parts_of(trainer.params).sentences(names, tower.tokenizer)
    unfolded = functional.normalize(tower.encode(tower.prepare(sentences), trainer.model.eval()().context))
    images = trainer.task.test.views[0]
    expected = tower.logit_scale * torch.tensor(images.features) @ unfolded.T
    torch.testing.assert_close(next(prompt.scorer(names, Towers(tower, backbone.image)).logits(images)), expected)
    assert prompt.backbone == backbone.identity
    assert prompt.classes == {"base": tiny.CLASSES[:3], "new": tiny.CLASSES[3:]}
    assert (tmp_path / "prompt").stat().st_size < 2400


def test_divergence_is_an_error_and_not_a_score(make_trainer):
    with pytest.raises(DivergedError, match="lower lr"):
        run(make_trainer(lr=1e30))


def test_each_half_competes_among_its_own_names_and_images_count_equally(make_trainer, uneven):
    trainer = make_trainer(data=uneven)
    test, every = trainer.finish(run(trainer)).test, logits(trainer)
    labels = torch.tensor(trainer.task.test.labels)
    base = (every[labels < 3, :3].argmax(dim=1) == labels[labels < 3]).float().mean().item()
    new = (every[labels >= 3, 3:].argmax(dim=1) == labels[labels >= 3] - 3).float().mean().item()
    assert (test.base, test.new) == pytest.approx((100 * base, 100 * new), abs=0.01)
    assert test.all == pytest.approx(100 * (every.argmax(dim=1) == labels).float().mean().item(), abs=0.01)
    assert score(HalfResult(75, 0, 0), HalfResult(100, 0, 0)) == Score(75.0, 100.0, 85.71)


def test_without_new_classes_the_objective_weighs_classes_equally():
    # Three images of the first class are right, the second's only one is wrong, and the third has none.
    base = evaluate_half(torch.eye(3)[[0, 0, 0, 0]], torch.tensor([0, 0, 0, 1]))
    assert score(base, None) == Score(75.0, None, None)
    assert round(objective(base, None), 2) == 50.0


def test_with_balance_a_class_gains_nothing_from_its_size(without_onednn, make_trainer, uneven):
    """When all images look alike, the best that plain training can do is to learn the classes' frequencies."""

    def favour(balance):
        trainer = make_trainer(data=uneven, method="coop", balance=balance, lr=0.02)
        labels = torch.tensor(trainer.task.train.labels)
        alike = trainer.task.train.views[0].take([0] * len(labels))
        for _ in range(150):
            trainer.step(alike, labels)
        return next(trainer.evaluator.scorer(with_new=False).logits(alike))[0].softmax(dim=0).tolist()

    assert favour(False) == pytest.approx([16 / 24, 2 / 24, 6 / 24], abs=0.02)
    assert favour(True) == pytest.approx([1 / 3] * 3, abs=0.02)


def test_confidence_breaks_ties_and_never_overturns_h():
    def of(accuracy, confidence):
        return objective(HalfResult(accuracy, confidence, 0), HalfResult(accuracy, confidence, 0))

    assert of(70, 0.5) < of(70, 0.51) < of(70, 1.0) < of(70.01, 0.0)


@pytest.mark.parametrize("source", ["clip", "siglip"])
@pytest.mark.parametrize(
    "compute",
    [
        Compute("cpu", torch.bfloat16),
        Compute("cpu", torch.float16),
    ],
    ids=["bfloat16", "float16"],
)
@pytest.mark.parametrize("given", [{}, {"fusion": "add", "vision": "coupled", "depth": 1}], ids=["pre", "every tower"])
def test_mixed_precision_stays_near_full_precision(request, make_trainer, source, compute, given):
    backbone = request.getfixturevalue(source)
    full, mixed = make_trainer(backbone, **given), make_trainer(backbone, compute=compute, **given)
    start = logits(full)
    moved = (trained(full) - start).norm()
    assert 0 < (trained(mixed) - logits(full)).norm() < 0.3 * moved
    assert mixed.model.context.dtype == torch.float32

    pixels = [*np.random.default_rng(0).integers(0, 256, (4, 1, 3, 16, 16), np.uint8)]
    features = [backbone.image.encode(pixels, each).cpu() for each in (compute, Compute())]
    assert 0 < (features[0] - features[1]).abs().max() < 0.02
