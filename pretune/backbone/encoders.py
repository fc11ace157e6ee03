"""From the name of a further frozen image encoder to its tower, or to one message that says why not."""

import hashlib
import json
import shutil
from dataclasses import replace
from pathlib import Path

import huggingface_hub
import numpy as np
import torch

from pretune.backbone.compute import CPU
from pretune.backbone.image_tower import ImageTower
from pretune.backbone.loading import (
    ImageEncoder,
    UnsupportedModelError,
    download_failure,
    load_backbone,
    revision_of,
    save_backbone,
    without_logging,
)
from pretune.backbone.names import HUB, LOCAL, BackboneIdentity, hub_place
from pretune.errors import InputError, cause_of

_CONFIG = "config.json"
_FILES = (_CONFIG, "preprocessor_config.json", "model*.safetensors", "model.safetensors.index.json")


def load_encoder(name: str, revision: str | None = None) -> ImageEncoder:
    """Load the model at a `revision` that a result has recorded, or else at the one that its name stands for."""
    try:
        with without_logging(), torch.random.fork_rng(devices=[]):
            folder = _folder_of(name, revision)
            if folder is None:
                encoder = load_backbone(_as_backbone(name)).encoder
                return replace(encoder, identity=replace(encoder.identity, name=name))
            tower = _tower_in(folder)
            width, height = tower.preprocess.size
            [feature] = tower.frames([np.zeros((1, 3, height, width), np.uint8)], CPU)
    except InputError:
        raise
    except UnsupportedModelError as error:
        raise InputError(
            f"The encoder '{name}' is not supported: {error}. Use an image model in timm's or transformers' format, "
            "with its weights as safetensors, such as vit_small_patch14_dinov2.lvd142m."
        ) from error
    except Exception as error:  # the libraries raise a dozen types
        if not name.startswith(LOCAL):
            failure = download_failure(f"The encoder '{name}'", error)
            raise InputError(f"{failure} A search can also do without it: --set encoders=null.") from error
        raise InputError(
            f"The encoder '{name}' could not be loaded: {cause_of(error)}. Give a folder with a whole checkpoint in "
            "timm's or transformers' format."
        ) from error
    identity = BackboneIdentity(name, _fingerprint(folder), revision_of(folder / _CONFIG))
    return ImageEncoder(identity, tower, len(feature))


def save_encoder(identity: BackboneIdentity, folder: Path) -> None:
    """Write all that `local-dir:` needs to load it without a network."""
    source = _folder_of(identity.name, identity.revision)
    if source is None:
        save_backbone(_as_backbone(identity.name), folder)
        return
    folder.mkdir(parents=True)
    for file in (file for pattern in _FILES for file in source.glob(pattern)):
        shutil.copyfile(file, folder / file.name)


def _folder_of(name: str, revision: str | None) -> Path | None:
    """Return where the checkpoint lies, or `None` if it is a whole backbone, which has a text tower too."""
    if name.startswith(LOCAL):
        folder = Path(name.removeprefix(LOCAL))
        return None if (folder / "open_clip_config.json").is_file() or _has_text(folder) else folder
    if not (place := hub_place(name)):
        return None
    repository, revision = place[0], revision or place[1]
    try:
        folder = Path(huggingface_hub.hf_hub_download(repository, _CONFIG, revision=revision)).parent
    except huggingface_hub.errors.RemoteEntryNotFoundError:  # open_clip's has another name
        return None
    if _has_text(folder):
        return None
    if _is_timms(folder):  # which needs no listing, and so no network once it is there
        huggingface_hub.hf_hub_download(repository, "model.safetensors", revision=folder.name)
    else:
        huggingface_hub.snapshot_download(repository, revision=folder.name, allow_patterns=[*_FILES])
    return folder


def _as_backbone(name: str) -> str:
    place = hub_place(name)
    if place and "@" in name:
        raise UnsupportedModelError("only a model without a text tower takes a revision")
    return HUB + place[0] if place else name


def _tower_in(folder: Path) -> ImageTower:
    if not any(folder.glob("model*.safetensors")):
        raise UnsupportedModelError("it has no model.safetensors")
    # Each library takes seconds to import, so only the one that is needed is.
    if _is_timms(folder):
        from pretune.backbone.from_timm import load_timm

        return load_timm(folder)
    from pretune.backbone.from_transformers import load_image_model

    return load_image_model(folder)


def _fingerprint(folder: Path) -> str:
    """That of the files, since a library may resample some weights, which each processor rounds in its own way."""
    digests = []
    for path in sorted(folder.glob("model*.safetensors")):
        with path.open("rb") as file:
            digests.append(hashlib.file_digest(file, "sha256").digest())
    return hashlib.sha256(b"".join(digests)).hexdigest()[:16]


def _is_timms(folder: Path) -> bool:
    return "architecture" in json.loads((folder / _CONFIG).read_bytes())


def _has_text(folder: Path) -> bool:
    return json.loads((folder / _CONFIG).read_bytes()).get("model_type") in ("clip", "siglip")
