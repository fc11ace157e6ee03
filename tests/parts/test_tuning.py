"""Tuning inside the towers: the fast paths against the libraries' layers, the published recipes, and the exports."""

import math
from dataclasses import asdict, replace
from functools import cache, partial

import numpy as np
import open_clip
import plain
import plain_tuning
import pytest
import timm
import tiny
import torch
from test_export import export, write_search
from test_parts import assert_near, gradients, label, plain_teacher
from torch.nn import functional

import pretune
from pretune.backbone import compute
from pretune.backbone.compute import CPU, Compute
from pretune.backbone.from_open_clip import wrap_open_clip
from pretune.backbone.loading import load_backbone
from pretune.decision.search import Search
from pretune.errors import InputError
from pretune.features.images import Images, ImageTowers
from pretune.features.needs import Needs
from pretune.model.prompt import Prompt
from pretune.model.scorer import Candidates, Model, Scorer
from pretune.parts.class_skipping import ClassSkipping
from pretune.parts.core.arguments import Batch, Towers
from pretune.parts.core.part import Parts
from pretune.parts.core.registry import BUILT_IN

BASE, ROWS = tiny.CLASSES[:3], [0, 1, 9, 17, 23]
TUNINGS = ["lora", "norms", "layers", "mmrl"]


@pytest.fixture(params=["deep_clip", "deep_siglip", "quick_clip"], scope="module")
def backbone(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="module")
def quick_clip(tmp_path_factory):
    """With OpenAI's activation, whose scale the towers fold into their weights."""
    layers = {"layers": 3}
    return load_backbone(
        tiny.write_open_clip(tmp_path_factory.mktemp("quick"), vision=layers, text=layers, quick_gelu=True)
    )


@pytest.fixture(scope="module")
def stock(backbone):
    return (plain.OpenClip if backbone.text.causal else plain.Siglip)(backbone.identity.name)


@pytest.fixture(scope="module")
def clips(backbone, make_task):
    pixels = make_task(backbone, needs=[Needs(pixels=True)]).train.views[0].pixels
    return [np.array(pixels[row]) for row in ROWS]


def shaken(trainer):
    """Move every weight off its start, at which LoRA changes nothing and MMRL's maps are all alike."""
    torch.manual_seed(0)
    with torch.no_grad():
        for weight in trainer.model.parameters():
            weight.add_(0.05 * torch.randn_like(weight))
    [part] = [part for part in trainer.parts if part.family == "tuning"]
    return part


def fast_output(trainer, backbone, vectors):
    candidates = Candidates.of(BASE, BASE, trainer.parts, backbone.text, {})
    scorer = Scorer(vectors, trainer.parts.for_inference(), candidates, Towers(backbone.text, backbone.image))
    return scorer.score(Batch(trainer.task.train.views[0].take(ROWS), "cpu"))


@pytest.mark.parametrize(
    "given",
    [
        {"method": "lora"},
        {"method": "lora", "tuning_from": 3, "lora_rank": 3, "lora_alpha": 2.0},
        {"method": "2sfs", "head": "none"},
        {"method": "2sfs", "head": "none", "tuning_from": 2, "tuning_towers": "image"},
        {"method": "skip_tuning", "tuning_from": 2},
        {"method": "pre", "tuning": "layers", "tuning_from": 3, "tuning_towers": "text"},
        {"method": "maple", "depth": 2, "tuning": "norms"},
        {"method": "mmrl", "tuning_from": 2},
        {"method": "mmrlpp", "tuning_from": 1, "mmrl_renewal": 0.4},
        {"method": "mmrl", "tuning_from": 1, "tuning_towers": "text", "mmrl_tokens": 2},
        {"method": "ivlp", "depth": 3, "tuning": "mmrl", "tuning_from": 1},
        {"method": "cocoop", "tcp": True, "tcp_layer": 2, "vision": "coupled", "tuning": "mmrl", "tuning_from": 3},
    ],
    ids=label,
)
def test_the_fast_path_equals_the_librarys_layers(backbone, stock, clips, make_trainer, given, monkeypatch):
    trainer = make_trainer(backbone, lora_dropout=0.0, **given)
    part, vectors = shaken(trainer), trainer.model.train()()
    labels = torch.tensor(trainer.task.train.labels[ROWS])
    if part.name in ("mmrl", "mmrlpp"):
        *_, slow, second = plain_tuning.mmrl_logits(stock, backbone, trainer.parts, part, vectors, BASE, clips)
    else:
        forward = lambda: plain.forward(stock, backbone, trainer.parts, vectors, BASE, clips)  # noqa: E731
        slow, second = plain_tuning.with_weights(stock, part, forward)[2], None

    def loss(logits, second):
        return sum(functional.cross_entropy(each, labels) for each in (logits, second) if each is not None)

    expected = gradients(loss(slow, second), trainer, retain_graph=True)
    for chunk_bytes in (compute._CHUNK_BYTES, 56 * 32 * 3):
        monkeypatch.setattr(compute, "_CHUNK_BYTES", chunk_bytes)
        fast = fast_output(trainer, backbone, vectors)
        torch.testing.assert_close((fast.logits, fast.second_logits), (slow, second), atol=1e-4, rtol=1e-4)
        assert_near(gradients(loss(fast.logits, fast.second_logits), trainer, retain_graph=True), expected)
    trainer.model.eval()
    torch.testing.assert_close(fast_output(trainer, backbone, vectors).logits, slow, atol=1e-4, rtol=1e-4)


def test_mmrl_has_the_published_loss_and_mixes_its_logits_among_trained_classes(backbone, stock, clips, make_trainer):
    trainer = make_trainer(backbone, method="mmrl", tuning_from=2, regularizer_weight=3.0)
    part, shots = shaken(trainer), trainer.task.train.views[0].take(ROWS)
    labels = torch.tensor(trainer.task.train.labels[ROWS])
    with torch.no_grad():
        found = plain_tuning.mmrl_logits(stock, backbone, trainer.parts, part, trainer.model(), tiny.CLASSES, clips)
    image, text, logits, second = found
    scores = next(trainer.evaluator.scorer().logits(shots))
    mixed = 0.7 * logits[:, :3] + 0.3 * second[:, :3]
    torch.testing.assert_close(scores[:, :3].softmax(dim=1), mixed.softmax(dim=1), atol=1e-4, rtol=0)
    torch.testing.assert_close(scores.softmax(dim=1)[:, 3:], logits.softmax(dim=1)[:, 3:], atol=1e-4, rtol=0)

    frozen_image, frozen_text, _ = plain_teacher(stock, backbone, clips, ["a picture of {}."])
    drift = (
        2
        - torch.cosine_similarity(image, frozen_image).mean()
        - torch.cosine_similarity(text[0, :3], frozen_text).mean()
    )
    errors = [functional.cross_entropy(each[:, :3], labels) for each in (logits, second)]
    torch.testing.assert_close(trainer.step(shots, labels), 0.7 * errors[0] + 0.3 * errors[1] + 3 * drift)


def test_loras_dropout_is_the_same_when_a_chunk_is_computed_again(deep_clip, make_trainer, monkeypatch):
    trainer, results = make_trainer(deep_clip, method="lora", lora_dropout=0.5), []
    shaken(trainer)
    monkeypatch.setattr(compute, "_CHUNK_BYTES", 56 * 32 * 3)
    for keeps_activations in (False, True):
        if keeps_activations:
            for tower in ("image_tower", "text_tower"):
                monkeypatch.setattr(f"pretune.backbone.{tower}.checkpoint", lambda run, *given, **_: run(*given))
        torch.manual_seed(1)
        logits = fast_output(trainer, deep_clip, trainer.model.train()()).logits
        results.append(gradients(logits.square().sum(), trainer))
    assert_near(*results)
    assert not torch.allclose(logits, fast_output(trainer, deep_clip, trainer.model()).logits, atol=1e-3)


@pytest.mark.parametrize("tuning", TUNINGS)
def test_zero_shot_after_a_tuned_run_is_identical(backbone, make_trainer, clips, tuning):
    def zero_shot():
        trainer = make_trainer(backbone, method="zeroshot")
        logits = next(trainer.evaluator.scorer().logits(trainer.task.test.views[0]))
        return logits, backbone.image.encode(clips, CPU)

    before = zero_shot()
    trainer = make_trainer(backbone, method="coop", tuning=tuning, tuning_from=1, tuning_rate=1.0)
    trainer.advance()
    trainer.finish(trainer.advance())
    torch.testing.assert_close(zero_shot(), before, atol=0, rtol=0)


@pytest.mark.parametrize("tuning", TUNINGS)
def test_half_precision_gives_nearly_the_same_gradients(deep_clip, make_trainer, tuning):
    found = []
    for each in (CPU, Compute("cpu", torch.bfloat16)):
        trainer = make_trainer(deep_clip, compute=each, method="lora", tuning=tuning, tuning_from=2, lora_dropout=0.0)
        shaken(trainer)
        trainer.step(trainer.task.train.views[0], torch.tensor(trainer.task.train.labels))
        found.append(torch.cat([weight.grad.flatten() for weight in trainer.model.parameters()]))
    assert 0.99 < torch.cosine_similarity(*found, dim=0) < 1


@pytest.mark.parametrize(
    ("method", "count"),
    [("lora", 184_320), ("2sfs", 61_440), ("mmrl", 4_992_256), ("mmrlpp", 813_312), ("skip_tuning", 62_099_456)],
)
def test_the_presets_have_the_published_sizes_on_vit_b_16(method, count):
    model = vit_b_16()
    params = BUILT_IN.fill(BUILT_IN.configure({"method": method}), model.text.tokenizer, "{}")
    parts = Parts(part for part in BUILT_IN.parts_of(params) if part.family == "tuning")
    assert sum(each.numel() for each in Model(parts, Towers(model.text, model.image), BASE).parameters()) == count


@cache
def vit_b_16():
    """Its weights are never filled in, which would take seconds."""
    with torch.device("meta"):
        model = open_clip.CLIP(**open_clip.get_model_config("ViT-B-16"))
    model.to_empty(device="cpu").logit_scale.data.zero_()
    open_clip.set_model_preprocess_cfg(model, asdict(open_clip.transform.PreprocessCfg()))
    return wrap_open_clip(model, open_clip.get_tokenizer("ViT-B-16"))


def rates_and_batches(trainer, monkeypatch):
    seen = []

    def step(images, labels):
        seen.append(([group["lr"] for group in trainer.optimizer.param_groups], labels.tolist(), images))
        return torch.zeros(())

    monkeypatch.setattr(trainer, "step", step)
    while not trainer.finished:
        trainer.advance(validate=False)
    return zip(*seen, strict=True)


def test_a_budget_takes_its_steps_on_torchs_cosine_and_changes_the_view_at_each_pass(make_trainer, monkeypatch):
    trainer = make_trainer(method="lora", lr=2e-4, epochs=4, steps_per_shot=5)
    rates, _, batches = rates_and_batches(trainer, monkeypatch)
    optimizer = torch.optim.SGD([torch.zeros(1)], 2e-4)
    cosine, expected = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 5 * 8, 1e-6), []
    for _ in range(5 * 8):
        expected.append(cosine.get_last_lr()[0])
        optimizer.step()
        cosine.step()
    assert [rate for [rate] in rates] == pytest.approx(expected)
    views = [int(batch.pixels[0] in trainer.task.train.views[1].pixels) for batch in batches]
    assert views[:9] == [0, 0, 0, 1, 1, 1, 0, 0, 0]


def test_skip_tuning_has_its_two_rates_and_batches_of_one_class(deep_clip, make_trainer, monkeypatch):
    trainer = make_trainer(deep_clip, method="skip_tuning", tuning_from=2, lr=2e-5, batch_size=4)
    rates, labels, _ = rates_and_batches(trainer, monkeypatch)
    assert (rates[0], rates[6]) == (pytest.approx([2.5e-7, 1e-6]), pytest.approx([5e-6, 2e-5]))
    assert trainer.optimizer.param_groups[0]["params"][0] in set(trainer.model.tuning["image"].parameters())
    assert sorted(labels[:6]) == [[label] * 4 for label in (0, 0, 1, 1, 2, 2)]


def test_a_step_keeps_the_nearest_half_of_the_classes_and_the_true_ones():
    part = ClassSkipping(BUILT_IN.configure({"method": "skip_tuning", "template": "{}"}))
    torch.manual_seed(0)
    part.frozen_text, image, sizes = torch.eye(200), torch.linspace(1, 0, 200)[None], []
    for _ in range(50):
        part.build(None, [""] * 200)
        kept = part.step_classes(image, torch.tensor([199]))[0].tolist()
        assert (kept[:50], kept[-1]) == ([*range(50)], 199)
        sizes.append(len(kept))
    assert np.mean(sizes) == pytest.approx(50 + sum(math.exp(-v / 0.3) for v in np.linspace(0, 5, 150)), abs=1)


@pytest.mark.parametrize("given", [{"method": "skip_tuning", "tuning_from": 2}, {"method": "cocoop"}], ids=label)
def test_a_step_that_skips_classes_has_the_gradient_of_the_kept_ones(backbone, make_trainer, ten, given, monkeypatch):
    monkeypatch.setattr(ClassSkipping, "step_classes", lambda part, *_: (kept, part.frozen_text))
    skipping, whole = (make_trainer(backbone, data=ten, skip_classes=each, **given) for each in (True, False))
    kept, shots = torch.tensor([1, 3, 4]), whole.task.train.views[0].take([8, 24])
    assert whole.task.train.labels[[8, 24]].tolist() == [1, 3]
    scorer = replace(whole.evaluator.scorer(with_new=False), vectors=whole.model())
    loss = functional.cross_entropy(scorer.score(Batch(shots, "cpu")).logits[:, kept], torch.tensor([0, 1]))
    assert skipping.step(shots, torch.tensor([1, 3])) == pytest.approx(loss.item(), abs=1e-5)
    assert_near([weight.grad for weight in skipping.model.parameters()], gradients(loss, whole))


def test_skipping_and_its_template_change_the_result(make_trainer, ten):
    changes = ({"skip_classes": False}, {}, {"template": "{} texture."})
    trainers = [
        make_trainer(data=ten, **{"method": "coop", "batch_size": 1, "skip_classes": True} | each) for each in changes
    ]
    assert len({round(trainer.advance(validate=False).loss, 4) for trainer in trainers}) == 3


def test_2sfs_second_stage_starts_at_the_tuned_text_and_fits_the_shots(deep_clip, make_trainer):
    short, long = (make_trainer(deep_clip, method="2sfs", prototype_steps=steps) for steps in (1, 30))
    errors = []
    for trainer in (short, long):
        shaken(trainer)
        logits = next(trainer.evaluator.scorer(with_new=False).logits(trainer.task.train.views[0]))
        errors.append(functional.cross_entropy(logits, torch.tensor(trainer.task.train.labels)))
    text = short.evaluator.scorer(with_new=False).shared_text
    torch.testing.assert_close(short.prompt().tensors["head.fitted.prototypes"], text, atol=8 * 2e-4, rtol=0)
    assert errors[1] < 0.9 * errors[0]


@pytest.mark.parametrize(("method", "first"), [("lora", 1), ("skip_tuning", 2)])
def test_an_export_merges_the_tuning_into_a_checkpoint_of_the_library(backbone, images, clips, method, first, tmp_path):
    given = {"method": method, "tuning_from": first, "steps_per_shot": 2, "lr": 0.01, "optimizer": "adamw"}
    exported = export(write_search(tmp_path / "search", data=images, backbone=backbone.identity.name, **given))
    prompt = Prompt.load(exported.prompt)
    learned = sum(tensor.numel() for tensor in prompt.tensors.values())
    assert learned == Search.open(tmp_path / "search").best.result.trainable_parameters

    scorer = prompt.scorer(tiny.CLASSES, Towers(backbone.text, backbone.image))
    [logits] = scorer.logits(Images.of_clips(clips, scorer.needs, ImageTowers(backbone.image), CPU))
    kind, parts = plain.OpenClip if backbone.text.causal else plain.Siglip, BUILT_IN.parts_of(prompt.params)
    merged, frozen = (
        plain.forward(kind(name), backbone, parts, scorer.vectors, tiny.CLASSES, clips)[2]
        for name in (f"local-dir:{exported.merged}", backbone.identity.name)
    )
    torch.testing.assert_close(merged, logits, atol=1e-4, rtol=1e-4)
    assert not torch.allclose(frozen, logits, atol=0.1)


@pytest.mark.parametrize("source", ["transformers' CLIP", "vit_base_patch16_siglip_224", "vit_base_patch16_clip_224"])
def test_the_other_libraries_towers_can_be_tuned_too(source, tmp_path, monkeypatch):
    monkeypatch.setattr(timm, "create_model", partial(timm.create_model, embed_dim=24, depth=2))
    vision = {"timm_model_name": source, "timm_pool": "map" if "siglip" in source else "token", "image_size": 224}
    vision["timm_proj"] = "none" if "siglip" in source else "linear"
    name = tiny.write_transformers_clip(tmp_path) if "CLIP" in source else tiny.write_open_clip(tmp_path, vision=vision)
    assert load_backbone(name).image.takes_changes


@pytest.mark.parametrize(
    ("vision", "given", "message"),
    [
        ({"layers": [1, 1, 1, 1], "width": 8, "image_size": 32}, {}, "tuning: lora needs a plain Vision"),
        ({"ls_init_value": 0.1}, {}, "tuning: lora needs an image tower like CLIP's"),
        ({"pool_type": "avg"}, {}, "tuning: lora needs an image tower like CLIP's"),
        ({}, {"tuning_from": 2}, "tuning_from: 2 is beyond the image tower's 1 layers"),
        ({}, {"tuning": "none"}, "leaves it nothing to train"),
    ],
)
def test_what_cannot_be_tuned_is_refused(vision, given, message, images, tmp_path):
    overrides = {"data": images, "backbone": tiny.write_open_clip(tmp_path / "model", vision=vision), **given}
    with pytest.raises(InputError, match=message):
        pretune.run_training(overrides=overrides | {"method": "lora"}, out=tmp_path / "out")
