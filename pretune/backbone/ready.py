"""A copy of a backbone in the cache, in pretune's own layers. It loads in a moment, without its library."""

import hashlib
import json
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, fields
from functools import cache
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from pydantic import TypeAdapter
from torch import Tensor, nn

from pretune.backbone.compute import CPU, Compute
from pretune.backbone.image_tower import Clip, ImageTower, Preprocess, VisionTransformer
from pretune.backbone.loading import Backbone
from pretune.backbone.names import LOCAL, BackboneIdentity
from pretune.backbone.text_tower import TextTower
from pretune.backbone.tokenizer import Tokenizer
from pretune.backbone.transformer import UNCHANGED, Transformer
from pretune.cache import cache_folder, label_folder, open_cache
from pretune.paths import replacing_atomically

_IDS = TypeAdapter(list[int])
_FRAME = ("start", "end", "pad", "positions", "unknown")


def ready_backbone(identity: BackboneIdentity, load: Callable[[], Backbone]) -> Backbone:
    """Return one that gives images nothing but their features. `load` is called only for what the cache lacks."""
    file, original = _file_of(identity), cache(load)
    with suppress(OSError, ValueError, KeyError, safetensors.SafetensorError):
        return _read(file, identity, original)
    image = original().image
    if image.blocks and image.takes_changes and not image.transformer(CPU).pool:
        with suppress(OSError, safetensors.SafetensorError):  # the cache may be full or read-only
            _write(file, original())
            return _read(file, identity, original)
    return original()


@dataclass(frozen=True)
class _ReadyImageTower(ImageTower):
    """It has no library's module."""

    layers: VisionTransformer

    def frozen_pass(
        self, clips: Sequence[Clip], compute: Compute, depths: Collection[int], *, to_the_end: bool
    ) -> tuple[Tensor | None, dict[int, Tensor]]:
        assert not depths
        if compute not in self._transformers:
            self._transformers[compute] = self.layers.to(compute)
        with torch.no_grad():
            return self.changed_frames(clips, 0, compute, UNCHANGED)[:, 0], {}


def _file_of(identity: BackboneIdentity) -> Path:
    """A local model that has been edited gets another file, and so is loaded and checked again."""
    sources = Path(identity.name.removeprefix(LOCAL)).iterdir() if identity.name.startswith(LOCAL) else ()
    states = [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in sorted(sources) if file.is_file()]
    key = hashlib.sha256(json.dumps([identity.name, states]).encode()).hexdigest()[:16]
    return cache_folder() / f"towers-v1-{identity.fingerprint}" / f"{key}.safetensors"


def _write(file: Path, backbone: Backbone) -> None:
    towers: dict[str, Transformer] = {"text": backbone.text, "image": backbone.image.transformer(CPU)}
    about: dict[str, Any] = {side: _plain_fields(tower) for side, tower in towers.items()}
    about["frame"] = {name: getattr(backbone.text.tokenizer, name) for name in _FRAME}
    about["preprocess"] = asdict(backbone.image.preprocess)
    weights = {f"{side}/{name}": each.clone() for side, tower in towers.items() for name, each in tower.weights.items()}
    label_folder(file.parent.name, f"the weights of {backbone.identity.name}, ready to load")
    with replacing_atomically(file) as partial:
        safetensors.torch.save_file(weights, partial, {"about": json.dumps(about)})
        partial.chmod(file.parent.stat().st_mode & 0o666)  # safetensors lets only the owner read
    for other in file.parent.glob(f"{'[0-9a-f]' * 16}.safetensors"):  # the same weights, as they were named before
        if other != file:
            other.unlink(missing_ok=True)


def _plain_fields(tower: Transformer) -> dict[str, Any]:
    values = {each.name: getattr(tower, each.name) for each in fields(tower)}
    return {name: value for name, value in values.items() if isinstance(value, int | float | str)} | {"packs": False}


def _read(file: Path, identity: BackboneIdentity, original: Callable[[], Backbone]) -> Backbone:
    weights: dict[str, dict[str, Tensor]] = {"text": {}, "image": {}}
    with safetensors.safe_open(file, "pt") as opened:
        about = json.loads(opened.metadata()["about"])
        for key in opened.offset_keys():
            side, name = key.split("/")
            weights[side][name] = opened.get_tensor(key)

    def encode(text: str) -> list[int]:
        with open_cache("tokens-v1", "the tokens of class names", must_keep=False) as known:
            key = json.dumps([identity.fingerprint, file.stem, text]).encode()
            with suppress(ValueError):  # it is not there, or is damaged
                return _IDS.validate_json(known.get(key) or b"")
            ids = list(original().text.tokenizer.encode(text))
            known.discard(key)
            known.add([(key, _IDS.dump_json(ids))])
        return ids

    frame = about["frame"] | {"start": tuple(about["frame"]["start"])}
    tokenizer = Tokenizer(
        **frame, library_encode=encode, library_decode=lambda ids: original().text.tokenizer.spell(*ids)
    )
    text = TextTower(**about["text"], weights=weights["text"], tokenizer=tokenizer)
    layers = VisionTransformer(**about["image"], weights=weights["image"], pool=None)
    preprocess = TypeAdapter(Preprocess).validate_python(about["preprocess"])
    return Backbone(identity, text, _ReadyImageTower(nn.Identity(), preprocess, None, layers))
