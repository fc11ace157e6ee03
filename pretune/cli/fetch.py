"""`pretune fetch`."""

from typing import Annotated

from typer import Argument

from pretune.backbone.names import BACKBONE_NAME, DEFAULT_BACKBONE
from pretune.config.request import load_definition


def fetch(
    backbone: Annotated[str, Argument(metavar="[B]", help=f"The model: {BACKBONE_NAME}.")] = DEFAULT_BACKBONE,
) -> None:
    """Download a model and check it, for machines without a network.

    The model goes into Hugging Face's cache, in the folder that the variable HF_HOME names.

    \b
    Examples:
      pretune fetch
      pretune fetch hf-hub:google/siglip-base-patch16-224
    """
    name = load_definition(None, {"backbone": backbone}).settings.backbone
    from huggingface_hub.constants import HF_HOME

    from pretune.backbone.loading import load_backbone

    load_backbone(name)
    print(f"{name} is ready. Without a network, set HF_HUB_OFFLINE=1, and HF_HOME to {HF_HOME} or a copy of it.")
