"""How a backbone and its device are named, and how results remember which backbone they used."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from pretune.kinds import OneOf, Text

DEFAULT_BACKBONE = "ViT-B-16:openai"
HUB, LOCAL = "hf-hub:", "local-dir:"

PUBLISHED_BACKBONES = (
    DEFAULT_BACKBONE,
    "ViT-B-16-quickgelu:openai",
    f"{HUB}openai/clip-vit-base-patch16",
    f"{HUB}timm/vit_base_patch16_clip_224.openai",
)
"""The names of OpenAI's CLIP ViT-B/16, which the papers use."""

BACKBONE_NAME = Text(
    f"ARCH:TAG of open_clip, {HUB}ORG/NAME or {LOCAL}PATH",
    lambda name: bool(re.fullmatch(rf"{HUB}[\w.-]+/[\w.-]+|{LOCAL}.+|(?!{HUB})[\w.-]+:[\w.-]+", name)),
)

DEVICE = OneOf(("auto", "cpu", "cuda"))


@dataclass(frozen=True)
class BackboneIdentity:
    """What a result keeps of its backbone, to load it again and to tell it from any other."""

    name: str
    fingerprint: str
    """A hash of the weights, which stays the same when the model is moved or renamed."""


class Precisions(NamedTuple):
    """Those of the frozen towers' matrix products. `None` leaves it to the device."""

    text: str | None = None
    """Whatever trains has this one, in the image tower too."""
    image: str | None = None
    """That in which images are encoded for the cache. By default it is the text tower's."""


DEVICES_OWN = Precisions()
