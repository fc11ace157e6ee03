"""Models in open_clip's format."""

from functools import partial
from pathlib import Path
from typing import Any

import open_clip
import timm
from open_clip.push_to_hf_hub import save_for_hf
from torch import Tensor, nn

from pretune.backbone.image_tower import Blocks, ImageTower
from pretune.backbone.names import HUB, LOCAL
from pretune.backbone.preprocess import Preprocess
from pretune.backbone.stock import StockModel, UnsupportedModelError, named_weights
from pretune.backbone.text_tower import TextTower, folded
from pretune.backbone.tokenizer import Tokenizer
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


def save_open_clip(name: str, folder: Path) -> None:
    save_for_hf(*_create(name), folder, safe_serialization=True)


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
    return StockModel(
        model,
        _text_tower(model, tokenizer),
        ImageTower(model.visual, preprocess, _blocks(model.visual)),
        lambda sentence: model.encode_text(tokenizer([sentence]))[0],
    )


def _blocks(visual: Any) -> Blocks | None:
    if type(visual) is open_clip.transformer.VisionTransformer:
        tokens, width = visual.positional_embedding.shape
        return Blocks([*visual.transformer.resblocks], visual.ln_pre, width, tokens)
    trunk: Any = getattr(visual, "trunk", None)
    if type(trunk) is timm.models.VisionTransformer:
        tokens = trunk.patch_embed.num_patches + trunk.num_prefix_tokens
        return Blocks([*trunk.blocks], trunk.norm_pre, trunk.embed_dim, tokens)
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


def _text_tower(model: Any, tokenizer: Any) -> TextTower:
    text = getattr(model, "text", model)  # CLIP holds the tower's parts itself; CustomTextCLIP holds the tower
    blocks = text.transformer.resblocks
    weights: dict[str, Tensor] = {
        "tokens": text.token_embedding.weight.detach(),
        "positions": text.positional_embedding.detach(),
        **named_weights({"norm": text.ln_final}),
    }
    if isinstance(text.text_projection, nn.Linear):
        weights |= named_weights({"head": text.text_projection})
    elif text.text_projection is not None:
        weights["head.weight"] = text.text_projection.detach().T.contiguous()
    width = weights["tokens"].shape[1]
    for layer, block in enumerate(blocks):
        parts = {"norm1": block.ln_1, "out": block.attn.out_proj, "norm2": block.ln_2}
        weights |= named_weights({**parts, "up": block.mlp.c_fc, "down": block.mlp.c_proj}, f"{layer}.")
        for kind, fused in (("weight", block.attn.in_proj_weight), ("bias", block.attn.in_proj_bias)):
            weights[f"{layer}.query.{kind}"] = fused.detach()[:width]
            weights[f"{layer}.key_value.{kind}"] = fused.detach()[width:]
    activation = _activation_name(blocks[0].mlp.gelu)
    return TextTower(
        _wrap_tokenizer(tokenizer),
        folded(weights, activation),
        layers=len(blocks),
        heads=blocks[0].attn.num_heads,
        activation=activation,
        norm_eps=text.ln_final.eps,
        causal=text.attn_mask is not None,
        reads_last_position=(model.text_pool_type if text is model else text.pool_type) == "last",
        logit_scale=model.logit_scale.exp().item(),
    )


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
    if not isinstance(module, nn.GELU):
        return "quick_gelu"
    return "gelu_pytorch_tanh" if module.approximate == "tanh" else "gelu"
