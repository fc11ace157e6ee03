"""The backbone that a prompt was learned on, wherever it is now."""

from pretune.backbone.loading import Backbone, load_backbone
from pretune.backbone.names import BACKBONE_NAME, LOCAL
from pretune.errors import InputError
from pretune.model.saved import Prompt
from pretune.paths import user_path
from pretune.runs.observer import Observer


def matching_backbone(prompt: Prompt, given: str | None, observer: Observer) -> Backbone:
    """Load the given backbone or else the prompt's own, and refuse one with other weights."""
    name = _backbone_name(prompt, given)
    observer.stage(f"Loading {name}")
    backbone = load_backbone(name)
    if backbone.identity.fingerprint != prompt.backbone.fingerprint:
        raise InputError(
            f"This prompt was learned on the backbone {prompt.backbone.name} (weights "
            f"{prompt.backbone.fingerprint}), and means nothing to {name} (weights "
            f"{backbone.identity.fingerprint}). Give the first as the backbone, or learn a prompt on this one."
        )
    return backbone if prompt.clean_text else backbone.with_text_as_typed()


def _backbone_name(prompt: Prompt, given: str | None) -> str:
    try:
        name = str(BACKBONE_NAME.parse(given or prompt.backbone.name))
    except InputError as error:
        raise InputError(f"backbone: {error}") from None
    if not name.startswith(LOCAL):
        return name
    folder = user_path(name.removeprefix(LOCAL))
    if not folder.is_dir():
        raise InputError(f"There is no backbone at {folder}. Say where that model is now: --backbone {LOCAL}PATH")
    return f"{LOCAL}{folder}"
