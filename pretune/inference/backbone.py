"""The backbone that a prompt was learned on, wherever it is now."""

from functools import partial

from pretune.backbone.loading import Backbone, ImageEncoder, load_backbone, load_encoder
from pretune.backbone.names import BACKBONE_NAME, LOCAL, BackboneIdentity
from pretune.backbone.ready import ready_backbone
from pretune.errors import InputError
from pretune.features.needs import Needs
from pretune.model.saved import Prompt
from pretune.observer import Observer
from pretune.parts.core.registry import Registry
from pretune.paths import user_path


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


def matching_encoder(key: str, identity: BackboneIdentity, observer: Observer) -> ImageEncoder:
    observer.stage(f"Loading {identity.name}")
    encoder = load_encoder(key)
    if encoder.identity.fingerprint != identity.fingerprint:
        raise InputError(
            f"The weights of {identity.name} are not those that this prompt was fitted with. Restore them."
        )
    return encoder


def quick_backbone(prompt: Prompt, given: str | None, registry: Registry, observer: Observer) -> Backbone:
    """Do the same, from the cache's ready copy if the prompt needs nothing of the images but their features."""
    parts = prompt.parts_from(registry)
    is_plain = not (Needs.of_all(parts.needs()).has_large_forms or parts.replacements.changes or registry.added)
    if not (is_plain and prompt.clean_text):
        return matching_backbone(prompt, given, observer)
    identity = BackboneIdentity(_backbone_name(prompt, given), prompt.backbone.fingerprint)
    return ready_backbone(identity, partial(matching_backbone, prompt, given, observer))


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
