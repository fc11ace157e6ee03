"""Checkpoints in transformers' format: CLIP and SigLIP, and image models as further encoders."""

import html
import json
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import ftfy
import torch
import transformers
from PIL import Image
from torch import Tensor, nn

from pretune.backbone.image_tower import Blocks, ImageTower, Preprocess
from pretune.backbone.loading import StockModel, UnsupportedModelError
from pretune.backbone.text_tower import TextTower
from pretune.backbone.tokenizer import Tokenizer
from pretune.backbone.transformer import ACTIVATIONS, Anatomy, named_weights

_CLASSES = {"clip": ("CLIPModel", "CLIPImageProcessor"), "siglip": ("SiglipModel", "SiglipImageProcessor")}


def supported_type(config_file: Path) -> str:
    model_type = json.loads(config_file.read_bytes()).get("model_type")
    if model_type not in _CLASSES:
        raise UnsupportedModelError(f"its model_type is '{model_type}'")
    return str(model_type)


def _read(folder: Path) -> tuple[Any, Any, Any]:
    """Return the model, its tokenizer and its image processor."""
    model_class, processor_class = _CLASSES[supported_type(folder / "config.json")]
    model = _frozen(getattr(transformers, model_class), folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # what transformers builds when the files are absent
        raise ValueError("the tokenizer's files are missing")
    return model, tokenizer, getattr(transformers, processor_class).from_pretrained(folder)


def _frozen(model_class: Any, folder: Path, **options: Any) -> Any:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model, loaded = model_class.from_pretrained(folder, dtype=torch.float32, output_loading_info=True, **options)
    missing = sorted(name for name in loaded["missing_keys"] if not name.startswith("pooler."))
    if missing:  # transformers would leave these random
        raise ValueError(f"the checkpoint lacks {len(missing)} weights, such as {missing[0]}")
    if loaded["missing_keys"]:  # a classifier's checkpoint, which reads the class token itself
        model.pooler = None
    return model.eval().requires_grad_(False)


def save_transformers(source: Path, folder: Path, changed: Mapping[str, Mapping[str, Tensor]]) -> None:
    parts = _read(source)
    if changed:
        _wrap(*parts).overwrite(changed)
    for part in parts:
        part.save_pretrained(folder)


def load_transformers(folder: Path) -> StockModel:
    return _wrap(*_read(folder))


def _wrap(model: Any, tokenizer: Any, processor: Any) -> StockModel:
    positions = model.config.text_config.max_position_embeddings

    def framed(sentence: str) -> list[int]:
        return list(tokenizer(sentence, padding="max_length", max_length=positions).input_ids)

    bare = partial(tokenizer.encode, add_special_tokens=False, split_special_tokens=True)
    wrapped = Tokenizer.wrap(bare, framed, tokenizer.decode, tokenizer.unk_token_id, _cleaning(model, tokenizer))
    anatomy, is_clip = _text_anatomy(model), model.config.model_type == "clip"
    text = TextTower(
        **anatomy.fields(),
        tokenizer=wrapped,
        causal=is_clip,
        reads_last_position=not is_clip,
        logit_scale=model.logit_scale.exp().item(),
    )
    return StockModel(
        model,
        text,
        _image_tower(model, _preprocess(processor, model)),
        lambda sentence: model.get_text_features(input_ids=torch.tensor([framed(sentence)])).pooler_output[0],
        anatomy,
    )


def _cleaning(model: Any, tokenizer: Any) -> Callable[[str], str]:
    if model.config.model_type == "clip":
        return _repaired
    # SigLIP 2's checkpoints ask for lower case, but name Gemma's tokenizer, which has no such option.
    return str.lower if tokenizer.init_kwargs.get("do_lower_case", True) else str


def _repaired(text: str) -> str:
    """CLIP never saw a curly apostrophe or `&amp;`: OpenAI's tokenizer mends them, and transformers' does not."""
    return html.unescape(html.unescape(ftfy.fix_text(text)))


class _Pooled(nn.Module):
    """The image half of a model, which can travel to workers without the text half."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.tower, self.projection = model.vision_model, getattr(model, "visual_projection", nn.Identity())

    def forward(self, pixels: Tensor) -> Tensor:
        features: Tensor = self.projection(self.tower(pixel_values=pixels).pooler_output)
        return features


def _image_tower(model: Any, preprocess: Preprocess) -> ImageTower:
    tower = model.vision_model
    tokens, width = tower.embeddings.position_embedding.weight.shape
    entry_norm = tower.pre_layrnorm if model.config.model_type == "clip" else nn.Identity()
    blocks = Blocks([*tower.encoder.layers], entry_norm, width, tokens, _image_anatomy)
    return ImageTower(_Pooled(model), preprocess, blocks)


def _preprocess(processor: Any, model: Any) -> Preprocess:
    side = model.config.vision_config.image_size
    return Preprocess(
        (side, side),
        "crop" if processor.do_center_crop else "squash",
        Image.Resampling(processor.resample).name.lower(),
        tuple(processor.image_mean),
        tuple(processor.image_std),
    )


def _text_anatomy(model: Any) -> Anatomy:
    text = model.text_model
    head = model.text_projection if model.config.model_type == "clip" else text.head
    views = named_weights({"norm": text.final_layer_norm, "head": head})
    return _anatomy(views | {"tokens": text.embeddings.token_embedding.weight.detach()}, text, "text")


def _image_anatomy(pooled: Any) -> Anatomy:
    tower = pooled.tower
    parts = {"patches": tower.embeddings.patch_embedding, "norm": tower.post_layernorm, "head": pooled.projection}
    views = named_weights(parts)
    if hasattr(tower, "pre_layrnorm"):  # CLIP's
        views |= named_weights({"entry_norm": tower.pre_layrnorm})
        views["class"] = tower.embeddings.class_embedding.detach()
    return _anatomy(views, tower, "image")


def _anatomy(ends: dict[str, Tensor], tower: Any, side: str) -> Anatomy:
    config, layers = tower.config, tower.encoder.layers
    if config.hidden_act not in ACTIVATIONS:
        raise UnsupportedModelError(f"its {side} tower uses hidden_act={config.hidden_act}")
    views = ends | {"positions": tower.embeddings.position_embedding.weight.detach()}
    for layer, block in enumerate(layers):
        attention = block.self_attn
        parts = {"query": attention.q_proj, "key": attention.k_proj, "value": attention.v_proj}
        parts |= {"norm1": block.layer_norm1, "out": attention.out_proj, "norm2": block.layer_norm2}
        views |= named_weights({**parts, "up": block.mlp.fc1, "down": block.mlp.fc2}, f"{layer}.")
    pool = getattr(tower, "head", None) if side == "image" else None
    return Anatomy(views, len(layers), config.num_attention_heads, config.hidden_act, config.layer_norm_eps, pool)


def load_image_model(folder: Path) -> ImageTower:
    """Return one that has no text tower."""
    model = _frozen(transformers.AutoModel, folder, trust_remote_code=False)
    if model.main_input_name != "pixel_values":
        raise UnsupportedModelError(f"its model_type is '{model.config.model_type}', which does not read only images")
    about = json.loads((folder / "preprocessor_config.json").read_bytes())
    size = about.get("crop_size") or about["size"]
    side = size if isinstance(size, int) else size.get("height") or size["shortest_edge"]
    preprocess = Preprocess((side, side), "crop", "bicubic", tuple(about["image_mean"]), tuple(about["image_std"]))
    if model.config.model_type != "dinov2":
        return ImageTower(_Summary(model, side), preprocess, None)
    tokens = 1 + (side // model.config.patch_size) ** 2
    blocks = Blocks([*model.encoder.layer], nn.Identity(), model.config.hidden_size, tokens, _dinov2_anatomy)
    return ImageTower(_Summary(model, side), preprocess, blocks)


class _Summary(nn.Module):
    """An image model's pooled output, or else its class token."""

    def __init__(self, model: Any, side: int) -> None:
        super().__init__()
        self.model, self.side = model, side

    def forward(self, pixels: Tensor) -> Tensor:
        output = self.model(pixel_values=pixels)
        pooled = getattr(output, "pooler_output", None)
        features: Tensor = output.last_hidden_state[:, 0] if pooled is None else pooled.flatten(1)
        return features


def _dinov2_anatomy(summary: Any) -> Anatomy:
    model, side = summary.model, summary.side
    config, embeddings, scales = model.config, model.embeddings, dict[str, Tensor]()
    tokens = torch.empty(1, 1 + (side // config.patch_size) ** 2, config.hidden_size)
    views = named_weights({"patches": embeddings.patch_embeddings.projection, "norm": model.layernorm})
    views |= {
        "class": embeddings.cls_token[0, 0],
        "positions": embeddings.interpolate_pos_encoding(tokens, side, side)[0],
    }
    for layer, block in enumerate(model.encoder.layer):
        attention = block.attention
        parts = {"query": attention.q_proj, "key": attention.k_proj, "value": attention.v_proj}
        parts |= {"norm1": block.norm1, "out": attention.o_proj, "norm2": block.norm2}
        views |= named_weights({**parts, "up": block.mlp.fc1, "down": block.mlp.fc2}, f"{layer}.")
        scales |= {f"{layer}.out": block.layer_scale1.lambda1, f"{layer}.down": block.layer_scale2.lambda1}
    layers, heads = config.num_hidden_layers, config.num_attention_heads
    return Anatomy(views, layers, heads, config.hidden_act, config.layer_norm_eps).scaled(scales)
