"""How a backbone is named, and how results remember which one they used."""

import re
from dataclasses import dataclass

from pretune.options import Text

DEFAULT_BACKBONE = "ViT-B-16:openai"
HUB, LOCAL = "hf-hub:", "local-dir:"

BACKBONE_NAME = Text(
    f"ARCH:TAG of open_clip, {HUB}ORG/NAME or {LOCAL}PATH",
    lambda name: bool(re.fullmatch(rf"{HUB}[\w.-]+/[\w.-]+|{LOCAL}.+|(?!{HUB})[\w.-]+:[\w.-]+", name)),
)


@dataclass(frozen=True)
class BackboneIdentity:
    name: str
    fingerprint: str
    """A hash of the weights, which stays the same when the model is moved or renamed."""
