"""Checkpoints are mocked as Dassl saves them, and scored by a plain forward pass through open_clip's own layers."""

import json
from pathlib import Path

import numpy as np
import open_clip
import pytest
import tiny
import torch
from torch.nn import functional

from pretune.backbone.compute import CPU
from pretune.backbone.loading import load_backbone
from pretune.errors import InputError
from pretune.features.images import Images, ImageTowers
from pretune.importing import conversion
from pretune.importing.request import read_request
from pretune.inference.assessment import assess, select_test_images
from pretune.inference.classifier import Classifier
from pretune.inference.predictions import evaluation_definition
from pretune.model.prompt import Prompt
from pretune.observer import Observer
from pretune.parts.core.arguments import Towers

TEXT, VISION, FEATURES, POSITIONS = 32, 48, 64, 32
TRAINED, UNSEEN = tiny.CLASSES[:3], ["river", "red_fox", "old oak tree"]
CLIPS = list(np.random.default_rng(0).integers(0, 256, (3, 1, 3, 16, 16), dtype=np.uint8))
LEARNER, BLOCK = "prompt_learner.", "{}_encoder.transformer.resblocks.{}.VPT_shallow"


@pytest.fixture(scope="module")
def name(tmp_path_factory):
    """Its three widths differ, and it has a layer beyond the deepest prompts."""
    towers = {"vision": {"layers": 4, "width": VISION}, "text": {"layers": 4}}
    return tiny.write_open_clip(tmp_path_factory.mktemp("deep"), seed=5, embed_dim=FEATURES, quick_gelu=True, **towers)


@pytest.fixture(scope="module")
def backbone(name):
    return load_backbone(name)


@pytest.fixture(scope="module")
def stock(name):
    return open_clip.create_model(name).eval().requires_grad_(False)


@pytest.fixture
def convert(tmp_path, monkeypatch, name, backbone):
    """Import a state, or a path. The module's backbone is loaded only once."""
    monkeypatch.setattr(conversion, "load_backbone", lambda each: backbone if each == name else load_backbone(each))

    def run(source, overrides=None, **flags):
        path = source if isinstance(source, Path) else save(tmp_path / "run", source)
        request = read_request(overrides or {}, **{"backbone": name, **flags})
        out = tmp_path / f"{len([*tmp_path.glob('*.safetensors')])}.safetensors"
        result = conversion.import_prompt(path, out, request, Observer())
        return Prompt.load(out), result

    return run


def save(run, state, file="model.pth.tar-5", **extra):
    weight = torch.nn.Parameter(torch.ones(2))
    optimizer = torch.optim.SGD([weight], 0.002, momentum=0.9)
    cosine = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 5.0)
    weight.sum().backward()
    optimizer.step()
    cosine.step()
    warm_up = {"successor": cosine, "warmup_epoch": 1, "cons_lr": 1e-5, "base_lrs": [0.002], "last_epoch": 5}
    saved = {"state_dict": state, "epoch": 5, "optimizer": optimizer.state_dict(), "scheduler": warm_up}
    folder = run / "prompt_learner"
    folder.mkdir(parents=True, exist_ok=True)
    torch.save({**saved, "val_result": np.float64(71.5), **extra}, folder / file)
    (folder / "checkpoint").write_text(f"{file}\n")
    return folder / file


def tokens(phrase, names):
    return open_clip.tokenize([f"{phrase} {each.replace('_', ' ')}." for each in names], POSITIONS)


def mock(stock, family, phrase=None, names=TRAINED):
    """Return a family's weights in half precision, and the text that its sentences begin with."""
    torch.manual_seed(1)
    length, phrase = (2, phrase or "a photo of a") if family == "maple" else (4, phrase or "X X X X")
    embedded = stock.token_embedding(tokens(phrase, names))
    state = {
        "ctx": torch.randn(length, TEXT),
        "token_prefix": embedded[:, :1],
        "token_suffix": embedded[:, 1 + length :],
    }

    def linear(prefix, inputs, outputs):
        state.update({f"{prefix}.weight": torch.randn(outputs, inputs) / 3, f"{prefix}.bias": torch.rand(outputs)})

    if family in ("cocoop", "kgcoop"):
        linear("meta_net.linear1", FEATURES, FEATURES // 16)
        linear("meta_net.linear2", FEATURES // 16, TEXT)
    if family == "kgcoop":
        state["bias_vectors"] = torch.randn(1, TEXT)
    if family in ("lstm1", "lstm2"):
        prefix = "encoder_network.lstm_head." if family == "lstm1" else "earlier_name.rnn."
        state |= torch.nn.LSTM(TEXT, TEXT // 2, int(family[-1]), bidirectional=True).state_dict(prefix=prefix)
    if family == "mlp":
        linear("encoder_network.module.0", TEXT, 7)
        linear("encoder_network.module.2", 7, TEXT)
    if family == "maple":
        linear("proj", TEXT, VISION)
        for index in range(2):
            state[f"compound_prompts_text.{index}"] = torch.randn(length, TEXT)
            linear(f"compound_prompt_projections.{index}", TEXT, VISION)
    if family == "promptsrc":
        state |= stock.visual.state_dict(prefix="ZS_image_encoder.")
    if family in ("maple", "ivlp", "promptsrc", "text_only"):
        state = {LEARNER + key: value for key, value in state.items()}
        state |= stock.visual.state_dict(prefix="image_encoder.") | {"logit_scale": stock.logit_scale}
        frozen = ("transformer", "positional_embedding", "ln_final", "text_projection")
        state |= {f"text_encoder.{key}": each for key, each in stock.state_dict().items() if key.startswith(frozen)}
    if family in ("ivlp", "promptsrc", "text_only"):
        state |= {BLOCK.format("text", layer): torch.randn(length, TEXT) for layer in (1, 2)}
    if family in ("ivlp", "promptsrc"):
        state |= {BLOCK.format("image", layer): torch.randn(length, VISION) for layer in (1, 2)}
        state["image_encoder.VPT"] = torch.randn(length, VISION)
    return {key: value.half() for key, value in state.items()}, phrase


def lstm(state, prefix, x):
    for layer in range(sum("weight_ih" in key for key in state) // 2):
        halves = []
        for direction, order in (("", 1), ("_reverse", -1)):
            part = {
                key[len(prefix) :].split("_l")[0]: state[key] for key in state if key.endswith(f"_l{layer}{direction}")
            }
            hidden = cell = torch.zeros(TEXT // 2)
            outputs = []
            for token in list(x)[::order]:
                gates = part["weight_ih"] @ token + part["bias_ih"] + part["weight_hh"] @ hidden + part["bias_hh"]
                take, keep, new, show = gates.chunk(4)
                cell = keep.sigmoid() * cell + take.sigmoid() * new.tanh()
                hidden = show.sigmoid() * cell.tanh()
                outputs.append(hidden)
            halves.append(torch.stack(outputs[::order]))
        x = torch.cat(halves, dim=1)
    return x


def plain_logits(stock, pixels, family, state, phrase, class_position="end", residual=True):
    state = {key.removeprefix(LEARNER): value.float() for key, value in state.items()}
    context, deep, vision = state["ctx"], [], []
    length = len(context)

    def linear(prefix, x):
        return x @ state[f"{prefix}.weight"].T + state[f"{prefix}.bias"]

    if family in ("lstm1", "lstm2"):
        prefix = "encoder_network.lstm_head." if family == "lstm1" else "earlier_name.rnn."
        context = residual * context + lstm(state, prefix, context)
    if family == "mlp":
        hidden = linear("encoder_network.module.0", context).relu()
        context = residual * context + linear("encoder_network.module.2", hidden)
    if family == "maple":
        deep = [state[f"compound_prompts_text.{index}"] for index in range(2)]
        vision = [linear("proj", context), *(linear(f"compound_prompt_projections.{i}", deep[i]) for i in range(2))]
    if family in ("ivlp", "promptsrc", "text_only"):
        deep = [state[BLOCK.format("text", layer)] for layer in (1, 2)]
    if family in ("ivlp", "promptsrc"):
        vision = [state["image_encoder.VPT"], *(state[BLOCK.format("image", layer)] for layer in (1, 2))]

    visual = stock.visual
    x = visual.conv1(pixels).flatten(2).transpose(1, 2)
    x = torch.cat([visual.class_embedding.expand(len(x), 1, -1), x], dim=1) + visual.positional_embedding
    x = visual.ln_pre(torch.cat([x, vision[0].expand(len(x), -1, -1)], dim=1) if vision else x)
    for layer, block in enumerate(visual.transformer.resblocks):
        if 0 < layer < len(vision):
            x[:, -length:] = vision[layer]
        x = block(x)
    images = functional.normalize(visual.ln_post(x[:, 0]) @ visual.proj, dim=-1)

    ids, rows = tokens(phrase, UNSEEN), []
    ends = ids.argmax(dim=1)
    for image in images:
        x = stock.token_embedding(ids)
        lease = linear("meta_net.linear2", linear("meta_net.linear1", image).relu()) if family == "cocoop" else 0
        x[:, 1 : 1 + length] = context + lease
        if class_position != "end":
            first = 1 + (length // 2 if class_position == "middle" else 0)
            for sentence, end in zip(x, ends.tolist(), strict=True):
                sentence[first : end - 1] = torch.cat([sentence[1 + length : end - 1], sentence[first : 1 + length]])
        x = x + stock.positional_embedding
        for layer, block in enumerate(stock.transformer.resblocks):
            if 0 < layer <= len(deep):
                x[:, 1 : 1 + length] = deep[layer - 1]
            x = block(x, attn_mask=torch.full((POSITIONS, POSITIONS), -torch.inf).triu(1))
        text = stock.ln_final(x)[range(len(x)), ends] @ stock.text_projection
        rows.append(stock.logit_scale.exp() * functional.normalize(text, dim=-1) @ image)
    return torch.stack(rows)


@pytest.mark.parametrize(
    ("family", "method", "phrase", "given"),
    [
        ("coop", "coop", None, {}),
        ("coop", "coop", None, {"class_position": "middle"}),
        ("coop", "coop", None, {"class_position": "front"}),
        ("kgcoop", "kgcoop", None, {}),
        ("cocoop", "cocoop", None, {}),
        ("lstm1", "pre", None, {}),
        ("lstm2", "pre", None, {}),
        ("lstm1", "pre", None, {"residual": False}),
        ("mlp", "pre", None, {}),
        ("maple", "maple", None, {}),
        ("maple", "maple", "X X", {}),
        ("ivlp", "ivlp", None, {}),
        ("text_only", "ivlp", None, {}),
        ("promptsrc", "promptsrc", None, {}),
    ],
)
def test_logits_equal_a_plain_forward_pass(convert, stock, backbone, family, method, phrase, given):
    state, phrase = mock(stock, family, phrase)
    prompt, _ = convert({f"module.{key}": value for key, value in state.items()}, given)
    assert prompt.params["method"] == method
    assert not prompt.params.keys() & {"lr", "epochs", "batch_size", "weight_decay", "dropout", "regularizer_weight"}
    scorer = prompt.scorer(UNSEEN, Towers(backbone.text, backbone.image))
    [logits] = scorer.logits(Images.of_clips(CLIPS, scorer.needs, ImageTowers(backbone.image), CPU))
    pixels = backbone.image.preprocess.normalise(torch.from_numpy(np.concatenate(CLIPS)))
    torch.testing.assert_close(logits, plain_logits(stock, pixels, family, state, phrase, **given), atol=2e-4, rtol=0)


def test_assumptions_are_stated_until_the_user_settles_them(convert, stock):
    state, _ = mock(stock, "lstm1")
    notes = " ".join(convert(state)[1].notes)
    assert all(each in notes for each in ("class_position", "residual", "No class names", "golden retriever"))
    assert convert(state, {"class_position": "end", "residual": "true"}, names=TRAINED)[1].notes == []
    assert "not the checkpoint's 3" in convert(state, names=UNSEEN)[1].notes[-1]
    state, _ = mock(stock, "coop")
    assert "Assumed CoOp" in convert(state)[1].notes[0]
    prompt, result = convert(state, method="prograd")
    assert prompt.params["method"] == "prograd"
    assert "Assumed CoOp" not in " ".join(result.notes)


def test_frozen_text_is_told_from_the_names(convert, stock):
    state, _ = mock(stock, "maple", "a satellite view over")
    with pytest.raises(InputError, match="begins with 'view over'"):
        convert(state)
    assert convert(state, names=TRAINED)[0].params["init"] == "X X view over"
    assert convert(state, {"init": "a satellite view over"})[0].params["init"] == "a satellite view over"
    with pytest.raises(InputError, match=r"leaves 'of a' .* has 'view over'"):
        convert(state, {"init": "a photo of a"})

    oaks = ["oak leaf", "oak bark (old)"]
    state, _ = mock(stock, "coop", names=oaks)
    assert convert(state, names=oaks)[0].params["init"] == "X X X X"
    with pytest.raises(InputError, match="Only class_position=end"):
        convert(mock(stock, "coop", "X X X X of a")[0], {"class_position": "middle"}, names=TRAINED)


def test_data_gives_the_names_and_the_halves(convert, stock, images):
    state, _ = mock(stock, "maple")
    prompt, result = convert(state, data=str(images))
    assert prompt.classes == {"base": TRAINED, "new": tiny.CLASSES[3:]}
    assert not any("not the checkpoint's" in note for note in result.notes)
    prompt, _ = convert(state, {"base_classes": "[dog, river]", "class_names": "{dog: puppy}"}, data=str(images))
    assert (prompt.classes["base"], prompt.labels[:2]) == (["river", "puppy"], ["river", "dog"])


def test_a_prompt_without_names_can_be_evaluated(convert, stock, images):
    prompt, _ = convert(mock(stock, "coop")[0])
    selection = select_test_images(prompt, evaluation_definition(images, {}), Observer(), all_images=False)
    result = assess(Classifier(prompt, None, Observer()), selection)
    assert [(each.name, each.images) for each in result.classes] == [(each, 6) for each in tiny.CLASSES]


def test_a_folder_stands_for_the_save_that_it_names(convert, stock, tmp_path):
    state, _ = mock(stock, "coop")
    save(tmp_path / "a", state, "model.pth.tar-9")
    best = save(tmp_path / "a", state, "model-best.pth.tar")
    assert [convert(each)[1].checkpoint for each in (best.parent, best.parent.parent)] == [str(best)] * 2
    best.unlink()
    with pytest.raises(InputError, match="not beside it"):
        convert(best.parent)
    (best.parent / "checkpoint").unlink()
    with pytest.raises(InputError, match=r"one of its files: model\.pth\.tar-9"):
        convert(best.parent)


LSTM_BIAS = "encoder_network.lstm_head.bias_hh_l0_reverse"


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("coop", {"ctx": torch.zeros(3, 4, TEXT)}, "class-specific"),
        ("coop", {"ctx": None}, "no context 'ctx'"),
        ("coop", {"ctx": torch.zeros(4, TEXT + 1)}, r"ctx has shape \[4, 33\], not \[4, 32\]"),
        ("coop", {"ctx": torch.full((4, TEXT), torch.nan)}, "NaN"),
        ("coop", {"ctx": torch.zeros(4, TEXT, dtype=torch.long)}, "floating-point"),
        ("coop", {"ctx": "text"}, "more than named tensors"),
        ("coop", {"module.ctx": torch.zeros(4, TEXT)}, "twice"),
        ("coop", {"token_suffix": None}, "token_suffix is missing"),
        ("coop", {"token_suffix": torch.ones(3, POSITIONS - 5, TEXT)}, "none of that model's tokens"),
        ("coop", {"adapter.weight": torch.zeros(1)}, "adapter.weight is not known"),
        ("cocoop", {"meta_net.linear2.bias": None}, "linear2.bias is missing"),
        (
            "lstm1",
            {LSTM_BIAS: None, f"{LSTM_BIAS}d": torch.zeros(64)},
            r"(?s)reverse is missing.*reversed is not known",
        ),
        ("mlp", {"encoder_network.module.4.weight": torch.zeros(7, TEXT)}, "4.weight is not known"),
        ("maple", {f"{LEARNER}compound_prompts_text.1": None}, "compound_prompts_text.1 is missing"),
        ("maple", {f"{LEARNER}proj.weight": torch.zeros(TEXT, TEXT)}, r"not \[48, 32\]"),
        ("ivlp", {"image_encoder.VPT": None}, "VPT is missing"),
        ("ivlp", {"image_encoder.VPT": torch.zeros(2, VISION)}, "length is 4 for text and 2 for vision"),
        ("ivlp", {BLOCK.format("image", 2): None}, "depth is 3 for text and 2 for vision"),
        ("ivlp", {BLOCK.format("text", 1): None}, "1.VPT_shallow is missing"),
        ("text_only", {"image_encoder.prompts": torch.zeros(4, VISION)}, "prompts is not known"),
        ("text_only", {BLOCK.format("text", layer): torch.zeros(4, TEXT) for layer in (3, 4)}, "beyond the text tower"),
    ],
)
def test_faulty_weights_are_refused(convert, stock, tmp_path, family, changes, message):
    state = mock(stock, family)[0] | changes
    with pytest.raises(InputError, match=message):
        convert({key: value for key, value in state.items() if value is not None})
    assert not [*tmp_path.glob("*.safetensors")]


@pytest.mark.parametrize(
    ("family", "overrides", "flags", "message"),
    [
        ("coop", {}, {"method": "pre"}, "'separate' encoders"),
        ("kgcoop", {}, {"method": "cocoop"}, "those of kgcoop"),
        ("cocoop", {}, {"method": "kgcoop"}, "those of cocoop"),
        ("coop", {}, {"method": "qnet"}, "method: 'qnet' is not known"),
        ("coop", {"residual": "false"}, {}, "only PRE"),
        ("maple", {"class_position": "front"}, {}, "always has the class name at the end"),
        ("maple", {"init": "random"}, {}, "leaves no words .* has 'of a'"),
        ("coop", {"init": "a good photo of a"}, {}, "leaves 'a' .* has no words"),
        ("coop", {"lr": "0.1"}, {}, "no use for lr"),
        ("coop", {"base_classes": "all"}, {}, "Add --data"),
        ("coop", {}, {"data": "digits", "names": TRAINED}, "Give one of them"),
        ("coop", {}, {"names": ["cat", " "]}, "at least two"),
        ("coop", {}, {"names": ["cat", "very " * 40]}, "need more"),
    ],
)
def test_contradictory_flags_are_refused(convert, stock, family, overrides, flags, message):
    with pytest.raises(InputError, match=message):
        convert(mock(stock, family)[0], overrides, **flags)


def test_another_backbone_of_the_same_width_is_refused(convert, stock, clip_name):
    with pytest.raises(InputError, match=r"not trained on .* start token"):
        convert(mock(stock, "coop")[0], backbone=clip_name)


class Payload:
    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return open, (str(self.marker), "w")


def test_a_foreign_global_is_refused_and_does_not_run(convert, stock, tmp_path):
    marker = tmp_path / "marker"
    path = save(tmp_path / "run", mock(stock, "coop")[0], val_result=Payload(marker))
    allowed = set(torch.serialization.get_safe_globals())
    with pytest.raises(InputError, match=r"refers to _?io\.open"):
        convert(path)
    assert not marker.exists()
    assert set(torch.serialization.get_safe_globals()) == allowed
    torch.load(path, weights_only=False)["val_result"].close()  # the payload is live
    assert marker.exists()


def test_other_files_are_refused(convert, stock, tmp_path):
    path = save(tmp_path / "run", mock(stock, "coop")[0])
    for content in (path.read_bytes()[:-100], b"", b"<html>Not found</html>"):
        path.write_bytes(content)
        with pytest.raises(InputError, match="is damaged"):
            convert(path)
    torch.save([1, 2], path)
    with pytest.raises(InputError, match="no state_dict"):
        convert(path)


def test_an_existing_file_is_kept(stock, name, tmp_path):
    path, out = save(tmp_path / "run", mock(stock, "coop")[0]), tmp_path / "mine"
    out.write_text("mine")
    with pytest.raises(InputError, match="overwrites nothing"):
        conversion.import_prompt(path, out, read_request({}, backbone=name), Observer())
    assert out.read_text() == "mine"


def test_the_command(cli, stock, name, tmp_path):
    save(tmp_path / "run", mock(stock, "lstm1")[0])
    done = cli("import", "run", "--backbone", name, "--classes", ",".join(TRAINED), "--set", "residual=no", "--json")
    result, prompt = json.loads(done.stdout), Prompt.load(tmp_path / "prompt.safetensors")
    assert (result["epoch"], result["params"]) == (5, prompt.params)
    assert (prompt.params["residual"], prompt.classes) == (False, {"base": TRAINED, "new": []})
    assert "Assumed that the class name stood at the end" in done.stderr
