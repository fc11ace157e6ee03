"""The prompted text tower against the stock libraries, in features and in the gradient to the context."""

import functools
import pickle
from dataclasses import replace

import open_clip
import pytest
import tiny
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from pretune.backbone import compute
from pretune.backbone.loading import load_backbone
from pretune.backbone.tokenizer import slot
from pretune.parts.context import Context
from pretune.parts.core.registry import BUILT_IN

SIGLIP_TEXT = {"no_causal_mask": True, "pool_type": "last", "proj_bias": True, "act_kwargs": {"approximate": "tanh"}}
WRITERS = {
    "open_clip": tiny.write_open_clip,
    "open_clip, QuickGELU": lambda folder: tiny.write_open_clip(folder, quick_gelu=True),
    "open_clip, SigLIP's tower": lambda folder: tiny.write_open_clip(folder, custom_text=True, text=SIGLIP_TEXT),
    "open_clip, MobileCLIP's tower": lambda folder: tiny.write_open_clip(
        folder, custom_text=True, text={"no_causal_mask": True}
    ),
    "transformers, CLIP": tiny.write_transformers_clip,
    "transformers, SigLIP": tiny.write_transformers_siglip,
}


def stock_open_clip(name):
    model, tokenizer = open_clip.create_model(name).eval(), open_clip.get_tokenizer(name)
    return getattr(model, "text", model).token_embedding, lambda texts: model.encode_text(tokenizer(texts))


def stock_transformers(name):
    model, tokenizer = transformers.AutoModel.from_pretrained(name), transformers.AutoTokenizer.from_pretrained(name)
    length = model.config.text_config.max_position_embeddings

    def encode(texts):
        ids = tokenizer(texts, padding="max_length", max_length=length, return_tensors="pt").input_ids
        return model.get_text_features(input_ids=ids).pooler_output

    return model.text_model.embeddings.token_embedding, encode


def assert_equals_stock(tower, embedding, encode, position="end", max_tokens=None):
    params = BUILT_IN.configure({"method": "coop", "init": "a photo of a", "class_position": position})
    params = BUILT_IN.fill(params, tower.tokenizer, "")
    sentences = BUILT_IN.parts_of(params).sentences(tiny.CLASSES, tower.tokenizer)
    context = tower.embed(Context(params).starting_tokens(tower.tokenizer)).requires_grad_()
    features = tower.encode(tower.prepare(sentences, max_tokens), context)
    direction = torch.randn(features.shape, generator=torch.Generator().manual_seed(0))
    (features * direction).sum().backward()

    embedded = []
    embedding.register_forward_hook(lambda module, ids, output: embedded.append(output))
    template = {"end": "a photo of a {}.", "middle": "a photo {} of a.", "front": "{} a photo of a."}[position]
    expected = encode([template.format(name.replace("_", " ")) for name in tiny.CLASSES])
    [token_gradients] = torch.autograd.grad((expected * direction).sum(), embedded)
    offset = len(tower.tokenizer.start)
    gradient = torch.stack(
        [
            sum(token_gradients[row, offset + sentence.index(slot(number))] for row, sentence in enumerate(sentences))
            for number in range(len(context))
        ]
    )
    assert (features - expected).abs().max() < 1e-4
    assert (context.grad - gradient).abs().max() < 1e-4 * max(1, gradient.abs().max())
    assert gradient.abs().max() > 0.01


@pytest.mark.parametrize("source", WRITERS)
def test_features_and_context_gradient_equal_the_stock_library(source, tmp_path):
    name = WRITERS[source](tmp_path)
    tower = load_backbone(name).text
    for position, max_tokens in [("end", None), ("middle", None), ("front", None), ("end", 7), ("middle", 64)]:
        stock = stock_open_clip(name) if source.startswith("open_clip") else stock_transformers(tmp_path)
        assert_equals_stock(tower, *stock, position, max_tokens)


def test_the_default_backbone_equals_open_clips_quickgelu_model(tmp_path, monkeypatch):
    for name in ("ViT-B-16", "ViT-B-16-quickgelu"):  # the image tower plays no part here
        monkeypatch.setitem(open_clip.factory._MODEL_CONFIGS[name]["vision_cfg"], "layers", 1)
    torch.manual_seed(0)
    stock = open_clip.create_model("ViT-B-16-quickgelu").eval()
    weights = tmp_path / "weights.pt"
    torch.save(stock.state_dict(), weights)
    pinned = {("timm/vit_base_patch16_clip_224.openai", "977e3dd0ec55ab8da155f2fbeb6b5f54948b6e3d"): weights}
    download = "pretune.backbone.from_open_clip.download_pretrained_from_hf"
    monkeypatch.setattr(download, lambda repository, revision: pinned[repository, revision])
    tower = load_backbone("ViT-B-16:openai").text
    weights.unlink()
    assert tower.activation == "quick_gelu"
    assert_equals_stock(tower, stock.token_embedding, lambda texts: stock.encode_text(open_clip.tokenize(texts)))


@given(
    prefix=st.lists(st.integers(-3, 5), max_size=6),
    tails=st.lists(st.lists(st.integers(-3, 5), max_size=20), min_size=1, max_size=30),
    max_tokens=st.integers(1, 400),
)
def test_packing_and_chunks_equal_each_sentence_alone(clip, prefix, tails, max_tokens):
    tower, sentences = clip.text, [(*prefix, *tail) for tail in tails]
    context = torch.linspace(-1, 1, 3 * tower.width).sin().view(3, -1).requires_grad_()
    packed = tower.encode(tower.prepare(sentences, max_tokens), context)
    alone = torch.cat([tower.encode(tower.prepare([sentence]), context) for sentence in sentences])
    torch.testing.assert_close(packed, alone, atol=1e-4, rtol=1e-4)
    gradients = [torch.autograd.grad(features.sin().sum(), context)[0] for features in (packed, alone)]
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-4)


def test_a_causal_tower_computes_the_prefix_once_and_nothing_after_the_end(clip):
    params = BUILT_IN.configure({"method": "coop", "context_length": 4})
    [chunk] = clip.text.prepare(
        BUILT_IN.parts_of(params).sentences(["cat", "dog", "golden retriever"], clip.text.tokenizer)
    )
    assert len(chunk.frozen) == (1 + 4) + 3 + 3 + 4


def test_chunks_keep_only_one_chunks_activations(siglip):
    def kept(classes):
        sizes, context = [], torch.ones(1, siglip.text.width, requires_grad=True)
        chunks = siglip.text.prepare([(slot(0), 5)] * classes, max_tokens=64)
        with torch.autograd.graph.saved_tensors_hooks(lambda saved: sizes.append(saved.numel()), lambda _: None):
            siglip.text.encode(chunks, context)
        return sum(sizes)

    assert kept(40) < 1.1 * kept(2)


def test_a_pickled_tower_needs_no_tokenizer_files(siglip):
    sentence = siglip.text.tokenizer.encode("a lazy dog")
    copy = pickle.loads(pickle.dumps(replace(siglip.text, tokenizer=siglip.text.tokenizer.portable())))
    assert copy.tokenizer.library_encode is None
    features = copy.encode(copy.prepare([copy.tokenizer.encode("a lazy dog")]))
    assert torch.equal(features, siglip.text.encode(siglip.text.prepare([sentence])))


@pytest.mark.skipif(not compute.onednn_works(torch.float32), reason="needs oneDNN on x86")
@pytest.mark.parametrize("broken", [lambda *_: 1 / 0, lambda x, *_: x], ids=["raises", "wrong"])
def test_when_torchs_private_product_breaks_the_public_one_takes_over_with_one_warning(broken, monkeypatch):
    monkeypatch.setattr(compute, "onednn_works", functools.cache(compute.onednn_works.__wrapped__))
    monkeypatch.setattr(compute, "_product", broken)
    x, weight = torch.randn(2, 4, 4)
    with pytest.warns(UserWarning, match="slower ones") as caught:
        products = [compute.FrozenLinear(weight)(x) for _ in range(2)]
    assert len(caught) == 1
    torch.testing.assert_close(products, [x @ weight.T] * 2)


def test_a_layer_that_is_being_trained_gets_its_gradient_among_frozen_ones():
    layer = torch.nn.Linear(4, 2)
    with compute.FrozenProducts():
        layer(torch.ones(3, 4)).sum().backward()
    assert torch.equal(layer.weight.grad, torch.full((2, 4), 3.0))
