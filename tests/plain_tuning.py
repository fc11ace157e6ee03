"""Tuned towers written the slow, obvious way: the stock library's own layers, with its own parameters replaced."""

import math

import plain
import torch
from torch.nn.functional import normalize

_OPEN_CLIP = {"norm1": "ln_1", "norm2": "ln_2", "out": "attn.out_proj", "up": "mlp.c_fc", "down": "mlp.c_proj"}
_SIGLIP = {"norm1": "layer_norm1", "norm2": "layer_norm2", "out": "self_attn.out_proj", "up": "mlp.fc1"}
_SIGLIP |= {"down": "mlp.fc2", "query": "self_attn.q_proj"}


def open_clip_weights(model, side, part):
    top = "visual." if side == "image" else ""
    ends = {"norm": "visual.ln_post" if top else "ln_final", "entry_norm": "visual.ln_pre"}
    found, own = {}, part.weights[side]
    if part.name == "lora":
        for layer, products in enumerate(lora_products(part, side), part.first):
            name = f"{top}transformer.resblocks.{layer}.attn.in_proj_weight"
            found[name] = model.get_parameter(name) + products.flatten(0, 1)
        return found
    for name, weight in own.items():
        match name.split("/"):
            case ["head", _]:
                found["visual.proj" if top else "text_projection"] = weight.T
            case [end, kind]:
                found[f"{ends[end]}.{kind}"] = weight
            case [layer, "query", kind]:
                fused = torch.cat([weight, own[f"{layer}/key_value/{kind}"]])
                found[f"{top}transformer.resblocks.{layer}.attn.in_proj_{kind}"] = fused
            case [layer, module, kind] if module != "key_value":
                found[f"{top}transformer.resblocks.{layer}.{_OPEN_CLIP[module]}.{kind}"] = weight
    return found


def siglip_weights(model, side, part):
    top = "vision_model" if side == "image" else "text_model"
    ends = {"norm": "post_layernorm" if side == "image" else "final_layer_norm", "head": "head"}
    found = {}
    if part.name == "lora":
        for layer, products in enumerate(lora_products(part, side), part.first):
            for letter, product in zip("qkv", products, strict=True):
                name = f"{top}.encoder.layers.{layer}.self_attn.{letter}_proj.weight"
                found[name] = model.get_parameter(name) + product
        return found
    for name, weight in part.weights[side].items():
        match name.split("/"):
            case [end, kind]:
                found[f"{top}.{ends[end]}.{kind}"] = weight
            case [layer, "key_value", kind]:
                for letter, half in zip("kv", weight.chunk(2), strict=True):
                    found[f"{top}.encoder.layers.{layer}.self_attn.{letter}_proj.{kind}"] = half
            case [layer, module, kind]:
                found[f"{top}.encoder.layers.{layer}.{_SIGLIP[module]}.{kind}"] = weight
    return found


def lora_products(part, side):
    own = part.weights[side]
    return part.lora_alpha / math.sqrt(part.lora_rank) * own["up"] @ own["down"]


class _Caller(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, work):
        return work()


def with_weights(stock, part, work):
    """Do some work while the library's model has the part's weights."""
    of_side = open_clip_weights if isinstance(stock, plain.OpenClip) else siglip_weights
    weights = {f"model.{name}": each for side in part.sides for name, each in of_side(stock.model, side, part).items()}
    return torch.func.functional_call(_Caller(stock.model), weights, (work,), strict=False)


def mmrl_tokens(part, side):
    """Return the first layer, each layer's tokens, and the share that they take from the earlier ones."""
    if side not in part.sides:
        return None
    own, shared = part.weights[side], part.weights.shared
    if part.name == "mmrl":
        return part.first, [layer(shared) for layer in own], 1
    layers = zip(own["left"], own["right"], own["bias"], strict=True)
    return (
        part.first,
        [shared @ own["weight"].T + shared @ right.T @ left.T + bias for left, right, bias in layers],
        part.mmrl_renewal,
    )


def mmrl_projection(stock, part):
    own = part.weights.projection
    if part.name == "mmrl":
        return own
    frozen = stock.model.visual.proj.T if isinstance(stock, plain.OpenClip) else torch.eye(len(own["left"]))
    return frozen + own["left"] @ own["right"]


def mmrl_logits(stock, backbone, parts, part, vectors, names, clips):
    """Return unit image and text features, the logits, and any second logits."""
    inserted = {side: mmrl_tokens(part, side) for side in ("image", "text")}
    image, text, logits = plain.forward(stock, backbone, parts, vectors, names, clips, inserted)
    if not inserted["image"]:
        return image, text, logits, None
    norm = stock.model.visual.ln_post if isinstance(stock, plain.OpenClip) else stock.vision.post_layernorm
    seconds = []
    for [pixels] in (backbone.image.preprocess.normalise(torch.tensor(clip)) for clip in clips):
        _, tokens = plain.image_and_inserted_tokens(stock, pixels, vectors.vision, inserted["image"])
        seconds.append(mmrl_projection(stock, part) @ norm(tokens).mean(dim=0))
    cosines = (normalize(torch.stack(seconds))[:, None] * text).sum(dim=-1)
    return image, text, logits, stock.model.logit_scale.exp() * cosines
