"""CLIP and SigLIP checkpoints in transformers' format."""

import html
import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import ftfy
import torch
import transformers
from PIL import Image
from torch import Tensor, nn

from pretune.backbone.image_tower import Blocks, ImageTower
from pretune.backbone.preprocess import Preprocess
from pretune.backbone.stock import StockModel, UnsupportedModelError, named_weights
from pretune.backbone.text_tower import ACTIVATIONS, TextTower, folded
from pretune.backbone.tokenizer import Tokenizer

_CLASSES = {"clip": ("CLIPModel", "CLIPImageProcessor"), "siglip": ("SiglipModel", "SiglipImageProcessor")}


def supported_type(config_file: Path) -> str:
    model_type = json.loads(config_file.read_bytes()).get("model_type")
    if model_type not in _CLASSES:
        raise UnsupportedModelError(f"its model_type is '{model_type}'")
    return str(model_type)


def _read(folder: Path) -> tuple[Any, Any, Any]:
    """Return the model, its tokenizer and its image processor."""
    model_class, processor_class = _CLASSES[supported_type(folder / "config.json")]
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model, loaded = getattr(transformers, model_class).from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    if missing := sorted(loaded["missing_keys"]):  # transformers would leave these random
        raise ValueError(f"the checkpoint lacks {len(missing)} weights, such as {missing[0]}")
    model.eval().requires_grad_(False)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # what transformers builds when the files are absent
        raise ValueError("the tokenizer's files are missing")
    return model, tokenizer, getattr(transformers, processor_class).from_pretrained(folder)


def save_transformers(source: Path, folder: Path) -> None:
    for part in _read(source):
        part.save_pretrained(folder)


def load_transformers(folder: Path) -> StockModel:
    model, tokenizer, processor = _read(folder)
    positions = model.config.text_config.max_position_embeddings

    def framed(sentence: str) -> list[int]:
        return list(tokenizer(sentence, padding="max_length", max_length=positions).input_ids)

    bare = partial(tokenizer.encode, add_special_tokens=False, split_special_tokens=True)
    wrapped = Tokenizer.wrap(bare, framed, tokenizer.decode, tokenizer.unk_token_id, _cleaning(model, tokenizer))
    return StockModel(
        model,
        _text_tower(model, wrapped),
        _image_tower(model, _preprocess(processor, model)),
        lambda sentence: model.get_text_features(input_ids=torch.tensor([framed(sentence)])).pooler_output[0],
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
    return ImageTower(_Pooled(model), preprocess, Blocks([*tower.encoder.layers], entry_norm, width, tokens))


def _preprocess(processor: Any, model: Any) -> Preprocess:
    side = model.config.vision_config.image_size
    return Preprocess(
        (side, side),
        "crop" if processor.do_center_crop else "squash",
        Image.Resampling(processor.resample).name.lower(),
        tuple(processor.image_mean),
        tuple(processor.image_std),
    )


def _text_tower(model: Any, tokenizer: Tokenizer) -> TextTower:
    text, config = model.text_model, model.config.text_config
    if config.hidden_act not in ACTIVATIONS:
        raise UnsupportedModelError(f"its text tower uses hidden_act={config.hidden_act}")
    is_clip = model.config.model_type == "clip"
    weights = {
        "tokens": text.embeddings.token_embedding.weight.detach(),
        "positions": text.embeddings.position_embedding.weight.detach(),
        **named_weights({"norm": text.final_layer_norm, "head": model.text_projection if is_clip else text.head}),
    }
    for layer, block in enumerate(text.encoder.layers):
        attention = block.self_attn
        parts = {"norm1": block.layer_norm1, "query": attention.q_proj, "out": attention.out_proj}
        parts |= {"norm2": block.layer_norm2, "up": block.mlp.fc1, "down": block.mlp.fc2}
        weights |= named_weights(parts, f"{layer}.")
        weights[f"{layer}.key_value.weight"] = torch.cat([attention.k_proj.weight, attention.v_proj.weight])
        weights[f"{layer}.key_value.bias"] = torch.cat([attention.k_proj.bias, attention.v_proj.bias])
    return TextTower(
        tokenizer,
        folded(weights, config.hidden_act),
        layers=config.num_hidden_layers,
        heads=config.num_attention_heads,
        activation=config.hidden_act,
        norm_eps=config.layer_norm_eps,
        causal=is_clip,
        reads_last_position=not is_clip,
        logit_scale=model.logit_scale.exp().item(),
    )
