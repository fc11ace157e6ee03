from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from pretune.backbone.tokenizer import slot
from pretune.errors import InputError
from pretune.model.scorer import Model
from pretune.parts.context import Context
from pretune.parts.core.registry import BUILT_IN


def model_of(params, tower):
    towers = SimpleNamespace(text=tower, text_width=tower.width, feature_width=512, vision_width=768)
    return Model(BUILT_IN.parts_of(params), towers, [])


def filled(backbone, **given):
    return BUILT_IN.fill(BUILT_IN.configure(given), backbone.text.tokenizer, "a photo of a {}.")


@pytest.mark.parametrize(
    ("given", "count"),
    [
        ({"method": "pre"}, 1_579_008),
        ({"method": "coop"}, 2_048),
        ({"method": "kgcoop"}, 2_048),
        ({"method": "prograd"}, 8_192),
        ({"method": "cocoop"}, 35_360),
        ({"method": "ivlp"}, 46_080),
        ({"method": "ivlp", "context_length": 2, "depth": 12}, 30_720),
        ({"method": "maple"}, 3_555_072),
        ({"method": "promptsrc"}, 46_080),
        ({"method": "qnet"}, 2_929_952),
        ({"method": "zeroshot"}, 0),
        ({"layers": 2}, 2_048 + 3_153_920),
        ({"encoder": "mlp"}, 2_048 + 66_112),
        ({"encoder": "mlp", "layers": 2}, 2_048 + 2 * 66_112),
        ({"encoder": "mlp", "shared": False}, 2_048 + 4 * 66_112),
        ({"encoder": "transformer"}, 2_048 + 6_304_768),
    ],
)
def test_trainable_parameters_at_width_512(clip, given, count):
    wide = replace(clip.text, weights={"tokens": torch.zeros(49408, 512), "positions": torch.zeros(77, 512)})
    assert sum(weight.numel() for weight in model_of(filled(clip, **given), wide).parameters()) == count


@pytest.mark.parametrize(
    ("method", "published"),
    [
        ("coop", {"encoder": "none", "regularizer": "none", "epochs": 200, "batch_size": 32}),
        ("pre", {"encoder": "bilstm", "shared": True, "residual": True, "layers": 1, "epochs": 50, "batch_size": 32}),
        ("kgcoop", {"regularizer": "anchor", "regularizer_weight": 8, "epochs": 100, "batch_size": 128}),
        (
            "prograd",
            {"regularizer": "prograd", "context_length": 16, "regularizer_weight": 1, "epochs": 100, "batch_size": 32},
        ),
        ("cocoop", {"fusion": "add", "epochs": 10, "batch_size": 1}),
        ("ivlp", {"depth": 9, "vision": "independent", "lr": 0.0025, "epochs": 20, "batch_size": 4, "average": False}),
        ("promptsrc", {"regularizer": "self", "lr": 0.0025, "epochs": 20, "ensemble": True, "average": True}),
        ("maple", {"context_length": 2, "depth": 9, "vision": "coupled", "lr": 0.0035, "epochs": 5, "batch_size": 4}),
    ],
)
def test_presets_hold_the_published_values(clip, method, published):
    common = {"context_length": 4, "init": "a photo of a", "class_position": "end", "lr": 0.002, "weight_decay": 5e-4}
    assert filled(clip, method=method).items() >= (common | published).items()


@pytest.mark.parametrize(
    ("given", "start", "sentence"),
    [
        ({}, "a photo of a", [0, 1, 2, 3, "cat ."]),
        ({"context_length": 6}, "x x a photo of a", [0, 1, 2, 3, 4, 5, "cat ."]),
        ({"context_length": 2}, "a photo", [0, 1, "of a cat ."]),
        ({"init": "a close-up photo of a"}, "a close-up photo of a", [*range(7), "cat ."]),
        ({"init": "random", "context_length": 2}, "", [0, 1, "cat ."]),
        ({"class_position": "middle", "context_length": 5}, "x a photo of a", [0, 1, "cat", 2, 3, 4, "."]),
        ({"class_position": "front"}, "a photo of a", ["cat", 0, 1, 2, 3, "."]),
    ],
)
def test_the_context_counts_tokens_and_is_laid_out_as_published(clip, given, start, sentence):
    tokenizer, params = clip.text.tokenizer, filled(clip, **given)
    pieces = [(slot(piece),) if isinstance(piece, int) else tokenizer.encode(piece) for piece in sentence]
    assert Context(params).starting_tokens(tokenizer) == tokenizer.encode(start)
    assert BUILT_IN.parts_of(params).sentences(["cat"], tokenizer) == [sum(pieces, ())]


@pytest.mark.parametrize(("embeddings", "expected"), [(0.01, 0.02), (0.18, 0.18)])
def test_a_random_start_is_scaled_to_the_backbone(clip, embeddings, expected):
    weights = {"tokens": embeddings * torch.randn(100, 512), "positions": torch.zeros(77, 512)}
    tower = replace(clip.text, weights=weights)
    model = model_of(filled(clip, method="coop", init="random", context_length=16), tower)
    assert model.context.std().item() == pytest.approx(expected, rel=0.05)


def test_the_skip_carries_the_context_alone_without_positions(clip):
    skipping, plain = (
        model_of(filled(clip, encoder="transformer", residual=each), clip.text) for each in (True, False)
    )
    plain.load_state_dict(skipping.state_dict())
    torch.testing.assert_close(skipping.final_vectors().context - plain.final_vectors().context, plain.context)


@pytest.mark.parametrize("encoder", ["bilstm", "transformer"])
@pytest.mark.parametrize("shared", [True, False])
def test_tokens_meet_only_in_a_shared_encoder(clip, encoder, shared):
    model = model_of(filled(clip, encoder=encoder, shared=shared), clip.text).eval()
    model().context[1].square().sum().backward()
    assert model.context.grad.any(dim=1).tolist() == [shared, True, shared, shared]


@pytest.mark.parametrize("method", ["pre", "zeroshot"])
def test_a_sentence_that_is_too_long_is_refused_and_not_cut(clip, method):
    fits = "dog " * (clip.text.tokenizer.capacity - 5)
    assert BUILT_IN.parts_of(filled(clip, method=method)).sentences([fits], clip.text.tokenizer)
    with pytest.raises(InputError, match=r"(?s)at most 30 tokens.*dog cat: 31 tokens"):
        BUILT_IN.parts_of(filled(clip, method=method)).sentences(["owl", fits + "cat"], clip.text.tokenizer)
