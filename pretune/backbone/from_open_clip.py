"""Models in open_clip's format."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import open_clip
from open_clip.pretrained import download_pretrained, download_pretrained_from_hf
from open_clip.push_to_hf_hub import save_for_hf
from open_clip.transform import merge_preprocess_dict
from torch import Tensor, nn

from pretune.backbone.from_timm import activation_name, trunk_anatomy, trunk_blocks
from pretune.backbone.image_tower import Blocks, ImageTower, Preprocess
from pretune.backbone.loading import StockModel, UnsupportedModelError, revision_of
from pretune.backbone.names import HUB, LOCAL, PINNED_REVISIONS
from pretune.backbone.text_tower import TextTower
from pretune.backbone.tokenizer import Tokenizer
from pretune.backbone.transformer import Anatomy, named_weights, split_attention
from pretune.errors import InputError, suggest

# Text settings that turn the tower into something other than a plain pre-norm Transformer.
_UNSUPPORTED = (
    "hf_model_name",
    "embed_cls",
    "use_pad_mask",
    "variable_text",
    "ls_init_value",
    "qk_norm",
    "scaled_cosine_attn",
    "scale_heads",
    "scale_attn_inner",
    "scale_attn",
    "scale_fc",
)
_FITS = {"shortest": "crop", "squash": "squash", "longest": "pad"}


def load_open_clip(name: str) -> StockModel:
    model, tokenizer, _, revision = _create(name)
    return replace(wrap_open_clip(model, tokenizer), revision=revision)


def save_open_clip(name: str, folder: Path, changed: Mapping[str, Mapping[str, Tensor]]) -> None:
    model, tokenizer, config, _ = _create(name)
    if changed:
        wrap_open_clip(model, tokenizer).overwrite(changed)
    save_for_hf(model, tokenizer, config, folder, safe_serialization=True)


def _create(name: str) -> tuple[Any, Any, dict[str, Any], str | None]:
    """Return the model, its tokenizer, a configuration that builds the same model without a tag, and its revision."""
    name, tagged = (name, {}) if name.startswith((HUB, LOCAL)) else _tagged(*name.split(":"))
    _check_supported(config := open_clip.get_model_config(name))
    weights, options = None, {}
    if name.startswith(HUB):
        weights = download_pretrained_from_hf(name.removeprefix(HUB))
    elif tagged:
        weights = _download(tagged)
        options = {"pretrained": weights, "force_preprocess_cfg": merge_preprocess_dict({}, tagged)}
    # Left alone, open_clip would run OpenAI's weights with the wrong activation.
    forced = {"quick_gelu": True} if tagged.get("quick_gelu") else {}
    model = open_clip.create_model(name, require_pretrained=True, force_quick_gelu=bool(forced), **options)
    return model, open_clip.get_tokenizer(name), config | forced, revision_of(weights) if weights else None


def _download(tagged: dict[str, Any]) -> str:
    """open_clip itself would always take the latest revision."""
    repository = tagged.get("hf_hub", "").rstrip("/")
    if revision := PINNED_REVISIONS.get(repository):
        return str(download_pretrained_from_hf(repository, revision=revision))
    return str(download_pretrained(tagged))


def _tagged(architecture: str, tag: str) -> tuple[str, dict[str, Any]]:
    """Return one of the models that open_clip lists, with what it knows of those weights."""
    tags = open_clip.list_pretrained_tags_by_model(architecture)
    if not tags:
        known = dict.fromkeys(name for name, _ in open_clip.list_pretrained())
        raise InputError(f"open_clip has no pretrained '{architecture}'. {suggest(architecture, known)}")
    if not open_clip.is_pretrained_cfg(architecture, tag):
        raise InputError(f"open_clip has no weights '{tag}' for {architecture}. {suggest(tag, tags)}")
    return architecture, open_clip.get_pretrained_cfg(architecture, tag)


def wrap_open_clip(model: Any, tokenizer: Any) -> StockModel:
    model.eval().requires_grad_(False)
    config = open_clip.get_model_preprocess_cfg(model)
    height, width = (config["size"],) * 2 if isinstance(config["size"], int) else config["size"]
    preprocess = Preprocess(
        (width, height), _FITS[config["resize_mode"]], config["interpolation"], (*config["mean"],), (*config["std"],)
    )
    anatomy = _text_anatomy(getattr(model, "text", model))
    return StockModel(
        model,
        _text_tower(model, tokenizer, anatomy),
        ImageTower(model.visual, preprocess, _blocks(model.visual)),
        lambda sentence: model.encode_text(tokenizer([sentence]))[0],
        anatomy,
    )


def _blocks(visual: Any) -> Blocks | None:
    if type(visual) is open_clip.transformer.VisionTransformer:
        tokens, width = visual.positional_embedding.shape
        return Blocks([*visual.transformer.resblocks], visual.ln_pre, width, tokens, _image_anatomy)
    return trunk_blocks(getattr(visual, "trunk", None), _timm_anatomy)


def _check_supported(config: dict[str, Any]) -> None:
    if "multimodal_cfg" in config or "vision_cfg" not in config or "text_cfg" not in config:
        raise UnsupportedModelError("it is not just an image tower beside a text tower")
    text = config["text_cfg"]
    unusual = [key for key in _UNSUPPORTED if text.get(key)]
    if text.get("text_arch", "clip") != "clip":
        unusual.append("text_arch")
    if text.get("pool_type", "argmax") not in ("argmax", "eos", "last"):
        unusual.append("pool_type")
    if unusual:
        raise UnsupportedModelError(f"its text tower uses {', '.join(f'{key}={text[key]}' for key in unusual)}")


def _text_tower(model: Any, tokenizer: Any, anatomy: Anatomy) -> TextTower:
    text = getattr(model, "text", model)  # CLIP holds the tower's parts itself; CustomTextCLIP holds the tower
    return TextTower(
        **anatomy.fields(),
        tokenizer=_wrap_tokenizer(tokenizer),
        causal=text.attn_mask is not None,
        reads_last_position=(model.text_pool_type if text is model else text.pool_type) == "last",
        logit_scale=model.logit_scale.exp().item(),
    )


def _text_anatomy(text: Any) -> Anatomy:
    views = {"tokens": text.token_embedding.weight.detach(), "positions": text.positional_embedding.detach()}
    return _anatomy(views, text.transformer.resblocks, text.ln_final, text.text_projection)


def _image_anatomy(visual: Any) -> Anatomy:
    views = named_weights({"patches": visual.conv1, "entry_norm": visual.ln_pre})
    views |= {"class": visual.class_embedding.detach(), "positions": visual.positional_embedding.detach()}
    return _anatomy(views, visual.transformer.resblocks, visual.ln_post, visual.proj)


def _anatomy(embeddings: dict[str, Tensor], blocks: Any, norm: Any, head: Any) -> Anatomy:
    views = embeddings | named_weights({"norm": norm})
    if isinstance(head, nn.Linear):
        views |= named_weights({"head": head})
    elif head is not None:
        views["head.weight"] = head.detach().T
    for layer, block in enumerate(blocks):
        parts = {"norm1": block.ln_1, "out": block.attn.out_proj, "norm2": block.ln_2}
        views |= named_weights({**parts, "up": block.mlp.c_fc, "down": block.mlp.c_proj}, f"{layer}.")
        views |= split_attention(block.attn.in_proj_weight, block.attn.in_proj_bias, f"{layer}.")
    return Anatomy(views, len(blocks), blocks[0].attn.num_heads, activation_name(blocks[0].mlp.gelu), norm.eps)


def _timm_anatomy(visual: Any) -> Anatomy:
    return trunk_anatomy(visual.trunk, getattr(visual.head, "proj", visual.trunk.head))


def _wrap_tokenizer(tokenizer: Any) -> Tokenizer:
    # Text that looks like a special token stays text. CLIP's own have underscores, which names lose anyway.
    if inner := getattr(tokenizer, "tokenizer", None):
        inner.split_special_tokens = True
    return Tokenizer.wrap(
        partial(tokenizer.encode, add_special_tokens=False),
        lambda text: tokenizer([text])[0].tolist(),
        partial(tokenizer.decode, stop_at_eos=False),
        getattr(inner, "unk_token_id", None),
    )
