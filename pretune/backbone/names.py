"""How a backbone and its device are named, and how results remember which backbone they used."""

import re
from dataclasses import dataclass, field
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

ENCODER_NAME = Text(
    f"a model's name in timm, ORG/NAME on Hugging Face with any @REVISION, {LOCAL}PATH, or a backbone",
    lambda name: (
        BACKBONE_NAME.accepts(name) or bool(re.fullmatch(rf"({HUB})?([\w-][\w.-]*/)?[\w.-]+(@[\w.-]+)?", name))
    ),
)

PINNED_REVISIONS = {
    "timm/vit_base_patch16_clip_224.openai": "977e3dd0ec55ab8da155f2fbeb6b5f54948b6e3d",
    "timm/vit_small_patch14_dinov2.lvd142m": "4610ca143709d58a633b6397a74412c2c3842454",
}
"""Those of the default models, by repository, so that no upload to the hub can change a result."""

BUNDLED_ENCODER = "encoder-{}"
"""By its place, the folder of a further encoder inside that of a bundled backbone."""

INT8 = "int8"
FLOATS = ("float32", "bfloat16", "float16")

DEVICE = OneOf(("auto", "cpu", "cuda"))


@dataclass(frozen=True)
class BackboneIdentity:
    """What a result keeps of its backbone, to load it again and to tell it from any other."""

    name: str
    fingerprint: str
    """A hash of the weights, which stays the same when the model is moved or renamed."""
    revision: str | None = field(default=None, compare=False)
    """The commit of the hub that they came from, if they did."""


class Precisions(NamedTuple):
    """Those of the frozen towers' matrix products. `None` leaves it to the device."""

    text: str | None = None
    """Whatever trains has this one, in the image tower too."""
    image: str | None = None
    """That in which images get their frozen features. Without one, it is the text tower's."""


DEVICES_OWN = Precisions()


def hub_place(encoder: str) -> tuple[str, str | None] | None:
    """Return the repository that a further encoder's name stands for, if any, with its named or pinned revision."""
    name, _, revision = encoder.removeprefix(HUB).partition("@")
    if ":" in name:
        return None
    repository = name if "/" in name else f"timm/{name}"
    return repository, revision or PINNED_REVISIONS.get(repository)
