"""Every part: one contract, the fast paths against plain ones, and the published mathematics."""

import copy
import math
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import plain
import pytest
import tiny
import torch
from examples import switched_on
from PIL import Image
from torch.nn import functional

import pretune
from pretune.backbone import compute
from pretune.backbone.compute import CPU
from pretune.backbone.loading import load_backbone
from pretune.config.request import load_definition
from pretune.errors import InputError
from pretune.features.needs import Needs
from pretune.inference.classifier import Classifier
from pretune.inference.predictions import PredictOptions
from pretune.model.prompt import Prompt
from pretune.model.scorer import Candidates
from pretune.observer import Observer
from pretune.parts._layers import QuaternionLinear
from pretune.parts.average import gaussian_weights
from pretune.parts.core.arguments import Batch
from pretune.parts.core.part import Part
from pretune.parts.core.registry import BUILT_IN
from pretune.parts.presets import PRESETS
from pretune.parts.regularizers import ensemble_templates, without_conflict
from pretune.training.task import measure


def tiny_preset(method):
    """Return a method at the sizes of the tiny models."""
    params = BUILT_IN.configure({"method": method})
    most = {"depth": 2, "tcp_layer": 2, "context_length": 4, "temporal_layers": 1, "tuning_from": 2}
    most |= {"steps_per_shot": 3, "prototype_steps": 3}
    part = {"tuning": "norms"} if method == "frozen_prompt" else {}
    return {"method": method, **part} | {name: limit for name, limit in most.items() if (params.get(name) or 0) > limit}


EVERYTHING = {"encoder": "mlp", "fusion": "cross_attention", "depth": 3, "vision": "coupled", "regularizer": "prograd"}
EVERYTHING_ELSE = {"fusion": "add", "tcp": True, "tcp_layer": 2, "vision": "independent", "temporal": True}
EXAMPLES = [
    *({"method": "coop"} | switched_on(part) for part in BUILT_IN.parts if switched_on(part)),
    *(tiny_preset(name) for name in PRESETS if "epochs" in BUILT_IN.configure({"method": name})),
    EVERYTHING | {"class_position": "middle", "shared": False},
    EVERYTHING_ELSE | {"head": "gda", "gda_unseen": True, "blend": True, "description_weight": 0.5},
    {"fusion": "add", "head": "dept"},
    EVERYTHING | {"tuning": "lora", "tuning_from": 2, "head": "prototypes", "prototype_steps": 3, "blend": True},
    EVERYTHING_ELSE | {"tuning": "mmrl", "tuning_from": 2, "skip_classes": True, "label_smoothing": 0.1},
    {"method": "mmrl", "tuning_from": 1, "temporal": True, "head": "gda", "description_weight": 0.5},
]


def without_schedule(given):
    """The contract test has a schedule of its own, on which a part alone is often the same as some preset."""
    params = BUILT_IN.configure(given)
    return str({name: params[name] for name in params if name not in ("method", "epochs", "lr", "batch_size")})


PARTS = [*{without_schedule(given): given for given in EXAMPLES}.values()]


def label(given):
    return " ".join(f"{name}={value}" for name, value in given.items())


@pytest.fixture(params=["deep_clip", "deep_siglip"], scope="module")
def backbone(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="module")
def stock(backbone):
    return (plain.OpenClip if backbone.text.causal else plain.Siglip)(backbone.identity.name)


@pytest.fixture(scope="module")
def clips(backbone, make_task):
    return [*map(np.array, make_task(backbone, needs=[Needs(pixels=True)]).train.views[0].pixels)]


def frozen_weights(backbone):
    return [*backbone.text.weights.values(), *backbone.image.module.parameters()]


@pytest.mark.parametrize("given", PARTS, ids=label)
def test_it_learns_leaves_the_backbone_untouched_and_predicts_the_same_once_saved(
    without_onednn, backbone, make_trainer, look, images, given, tmp_path, monkeypatch
):
    before, trainer = (
        copy.deepcopy(frozen_weights(backbone)),
        make_trainer(backbone, epochs=8, weight_decay=0.0, **given),
    )
    start, shots, labels = (
        copy.deepcopy(trainer.model.state_dict()),
        trainer.task.train.views[0],
        trainer.task.train.labels,
    )

    def error():
        scorer = trainer.evaluator.scorer(with_new=False)
        if trainer.params.get("regularizer") == "mimic":  # which learns from no image
            [teacher] = (part.frozen_text for part in trainer.parts if part.name == "mimic")
            return (scorer.shared_text - teacher).square().mean().item()
        return functional.cross_entropy(next(scorer.scored(shots)).logits, torch.tensor(labels)).item()

    first = error()
    while not trainer.finished:
        trainer.advance(validate=False)
    assert error() < 0.98 * first
    assert [name for name, weight in trainer.model.state_dict().items() if torch.equal(weight, start[name])] == []
    assert all(
        torch.equal(*pair) and pair[1].grad is None for pair in zip(before, frozen_weights(backbone), strict=True)
    )

    (tmp_path / "prompt").write_bytes(trainer.prompt().to_bytes())
    monkeypatch.setattr("pretune.inference.classifier.load_backbone", lambda name: backbone)
    classifier, test = Classifier(Prompt.load(tmp_path / "prompt"), None, Observer()), look(images).selection.test
    expected = next(trainer.evaluator.scorer().logits(trainer.task.test.views[0]))
    torch.testing.assert_close(classifier.file_logits(test, tiny.CLASSES), expected, atol=1e-3, rtol=0)
    [from_pil] = classifier.predict_images([Image.open(test[0].example.location)], PredictOptions(tiny.CLASSES))
    assert [*from_pil.probabilities.values()] == pytest.approx(expected[0].softmax(dim=0).tolist(), abs=1e-3)


def gradients(loss, trainer, **options):
    return torch.autograd.grad(loss, [*trainer.model.parameters()], **options)


def assert_near(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        assert (ours - theirs).norm() <= 1e-3 * theirs.norm() + 1e-6


@pytest.mark.parametrize(
    "given",
    [
        {"method": "cocoop"},
        {"method": "ivlp", "depth": 2},
        {"method": "maple", "depth": 3},
        {"method": "qnet", "depth": 2, "class_position": "front"},
        EVERYTHING | {"class_position": "middle"},
        {"method": "tcp", "tcp_layer": 3},
        {"method": "cocoop", "tcp": True, "tcp_layer": 2, "depth": 3, "class_position": "middle"},
    ],
    ids=label,
)
def test_the_fast_path_equals_the_plain_one(backbone, stock, clips, make_trainer, given, monkeypatch):
    trainer, rows = make_trainer(backbone, **given), [0, 1, 9, 17, 23]
    trainer.advance(validate=False)
    labels, vectors = torch.tensor(trainer.task.train.labels[rows]), trainer.model.eval()()
    slow = plain.forward(stock, backbone, trainer.parts, vectors, tiny.CLASSES[:3], [clips[row] for row in rows])[2]
    expected = gradients(functional.cross_entropy(slow, labels), trainer, retain_graph=True)

    whole, chunks, one_by_one = compute._CHUNK_BYTES, 200_000, 56 * 32 * 3
    for chunk_bytes in (whole, chunks, one_by_one):
        monkeypatch.setattr(compute, "_CHUNK_BYTES", chunk_bytes)
        candidates = Candidates.of(tiny.CLASSES[:3], tiny.CLASSES[:3], trainer.parts, backbone.text, {})
        scorer = replace(trainer.evaluator.scorer(with_new=False), vectors=vectors, candidates=candidates)
        fast = scorer.score(Batch(trainer.task.train.views[0].take(rows), "cpu")).logits
        torch.testing.assert_close(fast, slow, atol=1e-4, rtol=1e-4)
        assert_near(gradients(functional.cross_entropy(fast, labels), trainer, retain_graph=True), expected)


def plain_teacher(stock, backbone, clips, templates):
    frame, normalise = backbone.text.tokenizer, backbone.image.preprocess.normalise
    sentences = [[frame.encode(each.format(name.replace("_", " "))) for each in templates] for name in tiny.CLASSES[:3]]
    text = functional.normalize(
        torch.stack([sum(plain.text_feature(stock, frame, each) for each in row) for row in sentences])
    )
    image = torch.stack([plain.image_feature(stock, normalise(torch.tensor(clip))) for clip in clips])
    return image, text, stock.model.logit_scale.exp() * image @ text.T


@pytest.mark.parametrize("method", ["promptsrc", "prograd"])
def test_a_regularised_step_has_the_published_gradient(backbone, stock, clips, make_trainer, method):
    trainer = make_trainer(backbone, method=method, depth=2, vision="independent")
    conflicts = []
    trainer.advance(validate=False)
    trainer.advance(validate=False)
    for rows in ([0, 9], [1, 2], [17, 23], [8, 10]):
        labels, batch = torch.tensor(trainer.task.train.labels[rows]), [clips[row] for row in rows]
        image, text, logits = plain.forward(stock, backbone, trainer.parts, trainer.model(), tiny.CLASSES[:3], batch)
        templates = ensemble_templates() if method == "promptsrc" else ["a picture of {}."]
        frozen_image, frozen_text, frozen_logits = plain_teacher(stock, backbone, batch, templates)
        loss, teacher = functional.cross_entropy(logits, labels), frozen_logits.softmax(dim=1)
        soft = -(teacher * logits.log_softmax(dim=1)).sum()
        if method == "promptsrc":
            loss = loss + 25 * functional.l1_loss(text[0], frozen_text) + 10 * functional.l1_loss(image, frozen_image)
            loss = loss + (soft + (teacher * teacher.log()).sum()) / logits.numel()
        expected = list(gradients(loss, trainer, retain_graph=True))
        for index, k in enumerate(gradients(soft, trainer) if method == "prograd" else ()):
            conflicts.append(bool((agreement := (expected[index] * k).sum()) < 0))
            if conflicts[-1]:
                expected[index] = expected[index] - agreement / (k * k).sum() * k
        assert trainer.step(trainer.task.train.views[0].take(rows), labels) == pytest.approx(loss.item(), abs=1e-4)
        assert_near([weight.grad for weight in trainer.model.parameters()], expected)
        if method == "promptsrc":
            return
    assert set(conflicts) == {True, False}


@pytest.mark.parametrize("size", [0, 1e-30, 1e-7])
def test_prograd_ignores_a_teacher_without_a_gradient(size):
    task = torch.tensor([1.0, 2.0])
    assert torch.equal(without_conflict(task, torch.tensor([-size, 0.0]), 1), task)
    assert without_conflict(task, torch.tensor([-0.01, 0.0]), 1).tolist() == pytest.approx([0, 2], abs=1e-6)


def test_promptsrc_ends_on_the_published_average_of_its_epochs(make_trainer):
    assert gaussian_weights(20)[12:17] == pytest.approx([0.054, 0.242, 0.399, 0.242, 0.054], abs=5e-4)
    assert (len(set(ensemble_templates())), ensemble_templates()[-1]) == (60, "itap of the {}.")
    averaged, single = (make_trainer(method="coop", epochs=20, batch_size=32, average=each) for each in (True, False))
    expected = 0
    for share in gaussian_weights(20):
        assert torch.equal(averaged.model.context, single.model.context)
        averaged.advance(validate=False)
        single.advance(validate=False)
        expected += share * single.model.context.detach()
    torch.testing.assert_close(averaged.prompt().tensors["context"], expected)


def hamilton(p, q):
    """The product of two quaternions, from their scalar and vector parts."""
    return np.array([p[0] * q[0] - p[1:] @ q[1:], *(p[0] * q[1:] + q[0] * p[1:] + np.cross(p[1:], q[1:]))])


def test_the_quaternion_layer_is_the_hamilton_product():
    i, j, k = np.eye(4)[1:]
    assert hamilton(hamilton(i, j), k).tolist() == [-1, 0, 0, 0]
    torch.manual_seed(0)
    layer, x = QuaternionLinear(12, 8, "he", "chi"), torch.randn(12)
    weights, inputs = layer.weight.detach().numpy(), x.view(4, 3).numpy()
    expected = [sum(hamilton(weights[:, out, at], inputs[:, at]) for at in range(3)) for out in range(2)]
    np.testing.assert_allclose(layer(x).detach().view(4, 2).T, expected, atol=1e-6)


@pytest.mark.parametrize(("scale", "sigma"), [("glorot", (2 * (256 + 128)) ** -0.5), ("he", (2 * 256) ** -0.5)])
def test_quaternion_weights_start_as_the_supplement_says(scale, sigma):
    torch.manual_seed(0)
    uniform, chi = (QuaternionLinear(1024, 512, scale, each).weight.norm(dim=0) for each in ("uniform", "chi"))
    assert uniform.max().item() == pytest.approx(sigma, rel=1e-3)
    assert uniform.square().mean().item() == pytest.approx(sigma**2 / 3, rel=0.03)
    assert chi.square().mean().item() == pytest.approx(4 * sigma**2, rel=0.03)


@pytest.mark.parametrize("name", [part.name for part in BUILT_IN.parts if part.family == "fusion"])
def test_each_fusion_is_the_documented_formula(deep_clip, make_trainer, name):
    torch.manual_seed(0)
    [fusion] = make_trainer(deep_clip, fusion=name).parts.having(Part.fuse)
    w = {key: weight.normal_(0, 0.3) for key, weight in fusion.weights.state_dict().items()}
    c, feature, patches = torch.randn(4, 32), torch.randn(64), torch.randn(5, 48)

    def linear(key, x):
        return x @ w[f"{key}.weight"].T + w[f"{key}.bias"]

    def quaternion(key, x):
        j, k = x.chunk(2, dim=1)  # the real and i parts are zero
        a, b, c, d = w[f"{key}.1.weight"].transpose(1, 2)
        return torch.cat([-j @ c - k @ d, k @ c - j @ d, j @ a - k @ b, k @ a + j @ b], dim=1) + w[f"{key}.1.bias"]

    def attention():
        tokens, biases = functional.layer_norm(patches, [48]), w["attention.in_proj_bias"].chunk(3)
        inputs = zip("qkv", (c, tokens, tokens), biases, strict=True)
        parts = [(x @ w[f"attention.{key}_proj_weight"].T + bias).chunk(2, dim=1) for key, x, bias in inputs]
        heads = [(q @ k.T / 16**0.5).softmax(dim=1) @ v for q, k, v in zip(*parts, strict=True)]
        return c + linear("attention.out_proj", torch.cat(heads, dim=1))

    m = None if name == "cross_attention" else linear("meta_net.2", linear("meta_net.0", feature).relu()).expand(4, -1)
    expected = {
        "add": lambda: c + m,
        "quaternion": lambda: quaternion("layer", c + m),
        "quaternion_separate": lambda: torch.cat([quaternion("text", c), quaternion("image", m)], dim=1),
        "concat": lambda: linear("network.0", torch.cat([c, m], dim=1)),
        "mlp": lambda: linear("network.2", linear("network.0", torch.cat([c, m], dim=1)).relu()),
        "adapter": lambda: c + m + linear("network.2", linear("network.0", c + m).relu()),
        "cross_attention": attention,
    }[name]()
    torch.testing.assert_close(
        fusion.fuse(c, SimpleNamespace(features=feature[None], patches=patches[None]))[0],
        expected,
        atol=1e-4,
        rtol=1e-4,
    )


def test_maples_vision_prompts_are_maps_of_its_text_prompts(deep_clip, make_trainer):
    model = make_trainer(deep_clip, method="maple", depth=3).model
    assert torch.equal(model.vision[1].weight, model.vision[2].weight)
    for couple, text, vision in zip(model.vision, [model.context, *model.deep], model().vision, strict=True):
        torch.testing.assert_close(text @ couple.weight.T + couple.bias, vision)


@pytest.mark.parametrize("source", ["transformers' CLIP", "timm"])
def test_prompts_enter_the_other_libraries_towers_too(source, tmp_path):
    """The stock blocks are run by hand, and their result is handed to the stock pooling."""
    vision = {"timm_model_name": "test_vit3", "timm_pool": "map", "timm_proj": "linear", "image_size": 160}
    name = tiny.write_open_clip(tmp_path, vision=vision) if source == "timm" else tiny.write_transformers_clip(tmp_path)
    tower = load_backbone(name).image
    clip = np.random.default_rng(0).integers(0, 256, (1, 3, *tower.preprocess.size), np.uint8)
    seen, layers = [], tower.blocks.layers
    prompts = torch.randn(2, 3, tower.blocks.width)
    with layers[0].register_forward_pre_hook(lambda _, arguments: seen.append(arguments[0])):
        frozen = tower.encode([clip], CPU)
    [tokens] = seen
    assert tokens.shape == (1, tower.blocks.tokens, tower.blocks.width)
    x = torch.cat([tokens, tower.blocks.entry_norm(prompts[:1])], dim=1)
    for depth, layer in enumerate(layers):
        x = torch.cat([x[:, :-3], prompts[1:]], dim=1) if depth == 1 else x
        x = layer(x) if source == "timm" else layer(x, None)
    with layers[-1].register_forward_hook(lambda *_: x[:, :-3]):
        expected = tower.encode([clip], CPU)
    torch.testing.assert_close(tower.encode([clip], CPU, prompts), expected)
    assert not torch.allclose(expected, frozen, atol=1e-4)
    assert torch.equal(tower.encode([clip], CPU), frozen)


@pytest.mark.parametrize(
    ("vision", "given", "message"),
    [
        (
            {"layers": [1, 1, 1, 1], "width": 8, "image_size": 32},
            {"vision": ["none", "coupled"]},
            "vision: coupled needs a plain Vision",
        ),
        (
            {"layers": [1, 1, 1, 1], "width": 8, "image_size": 32},
            {"fusion": "cross_attention"},
            "fusion: cross_attention needs",
        ),
        ({}, {"depth": {"low": 1, "high": 3}}, "depth: 3 is beyond the text tower's 2 layers"),
        ({}, {"method": "maple", "depth": 2}, "depth: 2 is beyond the image tower's 1 layers"),
    ],
)
def test_what_the_backbone_cannot_run_is_refused_before_any_trial(vision, given, message, images, tmp_path):
    overrides = {"data": images, "backbone": tiny.write_open_clip(tmp_path / "model", vision=vision), **given}
    with pytest.raises(InputError, match=message):
        pretune.run_search("pre", overrides=overrides, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "given",
    [
        {"method": "zeroshot", "depth": 2},
        {"fusion": "add", "zero_real_axis": False},
        {"fusion": "adapter", "fusion_skip": True},
        {"method": "coop", "ensemble": True},
    ],
    ids=label,
)
def test_a_combination_that_means_nothing_is_refused(given, tmp_path):
    (tmp_path / "space.yaml").write_text(f"parameters: {given}")
    with pytest.raises(InputError, match="can never apply"):
        load_definition(tmp_path / "space.yaml", {})


def test_flops_are_counted_as_the_architecture_predicts(deep_clip, make_trainer):
    def layers(tokens, width):
        return 3 * (24 * tokens * width**2 + 4 * tokens**2 * width)

    def tower(tokens):
        return 2 * 4 * (3 * 8 * 8) * 48 + layers(tokens, 48) + 2 * 48 * 64

    def flops(**given):
        trainer = make_trainer(deep_clip, epochs=1, **given)
        return trainer.finish(trainer.advance()).cost.flops

    assert flops(method="pre") == tower(5) + 2 * 64 * 6
    assert flops(method="ivlp", depth=2) == tower(5 + 4) + 2 * 64 * 6
    assert tower(5) + layers(20, 32) / 2 < flops(method="cocoop") < tower(5) + layers(6 * 32, 32) / 4
    assert measure(lambda: torch.ones(3, 5) @ torch.ones(5, 7)).flops == 2 * math.prod([3, 5, 7])


def test_label_smoothing_is_torchs_and_goes_with_balance(make_trainer):
    trainer = make_trainer(method="coop", label_smoothing=0.2, balance=True)
    shots, labels = trainer.task.train.views[0], torch.tensor(trainer.task.train.labels)
    logits = next(trainer.evaluator.scorer(with_new=False).logits(shots)) + labels.bincount().log()
    torch.testing.assert_close(
        trainer.step(shots, labels), functional.cross_entropy(logits, labels, label_smoothing=0.2)
    )


def test_adamws_first_step_is_the_rate_against_the_gradients_sign_after_the_decay(make_trainer):
    trainer = make_trainer(method="coop", optimizer="adamw", lr=0.01, weight_decay=0.5)
    context, before = trainer.model.context, trainer.model.context.detach().clone()
    trainer.step(trainer.task.train.views[0], torch.tensor(trainer.task.train.labels))
    torch.testing.assert_close(context.detach(), before * (1 - 0.01 * 0.5) - 0.01 * context.grad.sign())
