"""What configurations ask of the backbone and of the images."""

from collections.abc import Sequence

from pretune.backbone.image_tower import ImageTower
from pretune.backbone.loading import Backbone
from pretune.backbone.text_tower import TextTower
from pretune.errors import InputError, bullets
from pretune.features.images import Forms
from pretune.prompts.fusions import OVER_PATCHES
from pretune.prompts.methods import PRESETS
from pretune.prompts.parameter import Params, Widths

DECIDING = ("depth", "vision", "fusion", "regularizer", "ensemble")
"""The parameters that this module looks at."""


def widths_of(text: TextTower, image: ImageTower | None) -> Widths:
    return Widths(text.width, text.feature_width, image.blocks.width if image and image.blocks else 0)


def forms_for(configurations: Sequence[Params], *, training: bool) -> Forms:
    def needs_features(params: Params) -> bool:
        teacher = training and params.get("regularizer") in ("prograd", "self")
        return teacher or not _has_vision(params) or params.get("fusion", "none") not in ("none", *OVER_PATCHES)

    return Forms(
        features=any(map(needs_features, configurations)),
        pixels=any(map(_has_vision, configurations)),
        patches=any(params.get("fusion") in OVER_PATCHES for params in configurations),
    )


def check_backbone(configurations: Sequence[Params], backbone: Backbone) -> None:
    problems, blocks = [], backbone.image.blocks
    for params in configurations:
        depth, fusion = params.get("depth", 1), params.get("fusion")
        layers = {"text": backbone.text.layers} | (
            {"image": len(blocks.layers)} if blocks and _has_vision(params) else {}
        )
        tower, most = min(layers.items(), key=lambda item: item[1])
        if depth > most:
            own = PRESETS[params["method"]].get("depth") == depth
            remedy = (
                f"That is {params['method']}'s own, which its baseline uses unless depth is fixed at" if own else "Use"
            )
            problems.append(f"depth: {depth} is beyond the {tower} tower's {most} layers. {remedy} {most} or less.")
        for key, asked in (("vision", _has_vision(params)), ("fusion", fusion in OVER_PATCHES)):
            if asked and not blocks:
                problems.append(
                    f"{key}: {params[key]} needs a plain Vision Transformer, and this image tower is a ResNet or "
                    f"another kind. Use a ViT backbone, or set {key} to none."
                )
    if problems:
        listed = bullets([*dict.fromkeys(problems)])
        raise InputError(f"The backbone '{backbone.identity.name}' cannot run this:{listed}")


def _has_vision(params: Params) -> bool:
    return bool(params.get("vision", "none") != "none")
