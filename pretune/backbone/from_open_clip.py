"""Models in open_clip's format."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import open_clip
import timm
from open_clip.push_to_hf_hub import save_for_hf
from torch import Tensor, nn

from pretune.backbone.image_tower import Blocks, ImageTower, Preprocess
from pretune.backbone.loading import StockModel, UnsupportedModelError
from pretune.backbone.names import HUB, LOCAL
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
    model, tokenizer, _ = _create(name)
    return wrap_open_clip(model, tokenizer)


def save_open_clip(name: str, folder: Path, changed: Mapping[str, Mapping[str, Tensor]]) -> None:
    model, tokenizer, config = _create(name)
    if changed:
        wrap_open_clip(model, tokenizer).overwrite(changed)
    save_for_hf(model, tokenizer, config, folder, safe_serialization=True)


def _create(name: str) -> tuple[Any, Any, dict[str, Any]]:
    """Return the model, its tokenizer, and a configuration that builds the same model without a tag."""
    name, options = (name, {}) if name.startswith((HUB, LOCAL)) else _tagged(*name.split(":"))
    _check_supported(config := open_clip.get_model_config(name))
    model = open_clip.create_model(name, require_pretrained=True, **options)
    forced = {"quick_gelu": True} if options.get("force_quick_gelu") else {}
    return model, open_clip.get_tokenizer(name), config | forced


def _tagged(architecture: str, tag: str) -> tuple[str, dict[str, Any]]:
    """Return how to ask for one of the models that open_clip lists."""
    tags = open_clip.list_pretrained_tags_by_model(architecture)
    if not tags:
        known = dict.fromkeys(name for name, _ in open_clip.list_pretrained())
        raise InputError(f"open_clip has no pretrained '{architecture}'. {suggest(architecture, known)}")
    if not open_clip.is_pretrained_cfg(architecture, tag):
        raise InputError(f"open_clip has no weights '{tag}' for {architecture}. {suggest(tag, tags)}")
    # Left alone, open_clip would only warn, and run OpenAI's weights with the wrong activation.
    quick_gelu = open_clip.get_pretrained_cfg(architecture, tag).get("quick_gelu", False)
    return architecture, {"pretrained": tag, "force_quick_gelu": quick_gelu}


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
    trunk: Any = getattr(visual, "trunk", None)
    if type(trunk) is timm.models.VisionTransformer:
        tokens = trunk.patch_embed.num_patches + trunk.num_prefix_tokens
        return Blocks([*trunk.blocks], trunk.norm_pre, trunk.embed_dim, tokens, _timm_anatomy)
    return None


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
    return Anatomy(views, len(blocks), blocks[0].attn.num_heads, _activation_name(blocks[0].mlp.gelu), norm.eps)


def _timm_anatomy(visual: Any) -> Anatomy:
    trunk, first = visual.trunk, visual.trunk.blocks[0]
    views = named_weights({"patches": trunk.patch_embed.proj, "entry_norm": trunk.norm_pre, "norm": trunk.norm})
    views["positions"] = trunk.pos_embed.detach()[0]
    if trunk.cls_token is not None:
        views["class"] = trunk.cls_token.detach()[0, 0]
    views |= named_weights({"head": getattr(visual.head, "proj", trunk.head)})
    for layer, block in enumerate(trunk.blocks):
        parts = {"norm1": block.norm1, "out": block.attn.proj, "norm2": block.norm2}
        views |= named_weights({**parts, "up": block.mlp.fc1, "down": block.mlp.fc2}, f"{layer}.")
        views |= split_attention(block.attn.qkv.weight, block.attn.qkv.bias, f"{layer}.")
    activation = _activation_name(first.mlp.act)
    return Anatomy(views, len(trunk.blocks), first.attn.num_heads, activation, first.norm1.eps, trunk.attn_pool)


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


def _activation_name(module: nn.Module) -> str:
    if isinstance(module, nn.GELU):
        return "gelu_pytorch_tanh" if module.approximate == "tanh" else "gelu"
    return {"GELU": "gelu", "GELUTanh": "gelu_pytorch_tanh"}.get(type(module).__name__, "quick_gelu")  # timm's own
