"""Image models in timm's format: further encoders, and the trunks of some of open_clip's towers."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import timm
from torch import nn

from pretune.backbone.image_tower import Blocks, ImageTower, Preprocess
from pretune.backbone.transformer import Anatomy, named_weights, split_attention

# timm runs DINOv2 at 518 pixels, which takes seven times as long as the size that its makers classify at.
_DINOV2_SIDE = 224


def load_timm(folder: Path) -> ImageTower:
    """Its feature is what its classifier would read."""
    about = json.loads((folder / "config.json").read_bytes())
    options = {"img_size": _DINOV2_SIDE} if "dinov2" in about["architecture"] else {}
    model = timm.create_model(f"local-dir:{folder}", pretrained=True, num_classes=0, **options)
    model.eval().requires_grad_(False)
    config = model.pretrained_cfg
    height, width = (_DINOV2_SIDE, _DINOV2_SIDE) if options else config["input_size"][1:]
    preprocess = Preprocess((width, height), "crop", config["interpolation"], (*config["mean"],), (*config["std"],))
    return ImageTower(model, preprocess, trunk_blocks(model, _scaled_anatomy))


def trunk_blocks(trunk: Any, anatomy: Callable[[Any], Anatomy]) -> Blocks | None:
    if type(trunk) is not timm.models.VisionTransformer:
        return None
    tokens = trunk.patch_embed.num_patches + trunk.num_prefix_tokens
    return Blocks([*trunk.blocks], trunk.norm_pre, trunk.embed_dim, tokens, anatomy)


def _scaled_anatomy(model: Any) -> Anatomy:
    scales = {
        f"{layer}.{name}": scale.gamma
        for layer, block in enumerate(model.blocks)
        for name, scale in (("out", block.ls1), ("down", block.ls2))
        if hasattr(scale, "gamma")
    }
    return trunk_anatomy(model, model.head).scaled(scales)


def trunk_anatomy(trunk: Any, head: nn.Module) -> Anatomy:
    first = trunk.blocks[0]
    views = named_weights({"patches": trunk.patch_embed.proj, "entry_norm": trunk.norm_pre, "norm": trunk.norm})
    views["positions"] = trunk.pos_embed.detach()[0]
    if trunk.cls_token is not None:
        views["class"] = trunk.cls_token.detach()[0, 0]
    views |= named_weights({"head": head})
    for layer, block in enumerate(trunk.blocks):
        parts = {"norm1": block.norm1, "out": block.attn.proj, "norm2": block.norm2}
        views |= named_weights({**parts, "up": block.mlp.fc1, "down": block.mlp.fc2}, f"{layer}.")
        views |= split_attention(block.attn.qkv.weight, block.attn.qkv.bias, f"{layer}.")
    activation = activation_name(first.mlp.act)
    return Anatomy(views, len(trunk.blocks), first.attn.num_heads, activation, first.norm1.eps, trunk.attn_pool)


def activation_name(module: nn.Module) -> str:
    if isinstance(module, nn.GELU):
        return "gelu_pytorch_tanh" if module.approximate == "tanh" else "gelu"
    return {"GELU": "gelu", "GELUTanh": "gelu_pytorch_tanh"}.get(type(module).__name__, "quick_gelu")  # timm's own
