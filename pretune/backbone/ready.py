"""A copy of a backbone or a further encoder in the cache, which loads in a moment and without its library."""

import hashlib
import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, fields
from functools import cache
from pathlib import Path
from typing import Any, Self, TypeVar

import safetensors.torch
import torch
from pydantic import TypeAdapter
from torch import Tensor, nn

from pretune.backbone.compute import CPU, Compute
from pretune.backbone.image_tower import Clip, ImageTower, Preprocess
from pretune.backbone.int8 import Int8Transformer
from pretune.backbone.loading import Backbone, ImageEncoder
from pretune.backbone.names import INT8, LOCAL, BackboneIdentity
from pretune.backbone.text_tower import TextTower
from pretune.backbone.tokenizer import Tokenizer
from pretune.backbone.transformer import Transformer
from pretune.backbone.vision_transformer import VisionTransformer
from pretune.cache import cache_folder, label_folder, open_cache
from pretune.paths import replacing_atomically

_IDS = TypeAdapter(list[int])
_Model = TypeVar("_Model", Backbone, ImageEncoder)
_FRAME = ("start", "end", "pad", "positions", "unknown")


def ready_backbone(identity: BackboneIdentity, load: Callable[[], Backbone], compute: Compute) -> Backbone:
    """Return one that gives images nothing but their features. `load` is called only for what the cache lacks."""
    file, original = _file_of(identity, compute), cache(load)

    def read() -> Backbone:
        about, weights = _read(file)
        tokenizer = _tokenizer(about["frame"], identity.fingerprint, file.stem, original)
        text = TextTower(**about["text"], weights=weights["text"], tokenizer=tokenizer)
        return Backbone(identity, text, _ReadyImageTower.of(about, weights["image"]))

    return _ready(read, lambda: _write(file, original().encoder, compute, original().text)) or original()


def ready_encoder(identity: BackboneIdentity, load: Callable[[], ImageEncoder], compute: Compute) -> ImageEncoder:
    file, original = _file_of(identity, compute, "-encoder"), cache(load)

    def read() -> ImageEncoder:
        about, weights = _read(file)
        tower = _ReadyImageTower.of(about, weights["image"])
        return ImageEncoder(identity, tower, tower.layers.feature_width)

    return _ready(read, lambda: _write(file, original(), compute)) or original()


def _ready(read: Callable[[], _Model], write: Callable[[], None]) -> _Model | None:
    with suppress(OSError, ValueError, KeyError, safetensors.SafetensorError):
        return read()
    with suppress(OSError, safetensors.SafetensorError):  # the cache may be full or read-only
        write()
        return read()
    return None


@dataclass(frozen=True)
class _ReadyImageTower(ImageTower):
    """It has no library's module."""

    layers: VisionTransformer

    @classmethod
    def of(cls, about: dict[str, Any], weights: dict[str, Tensor]) -> Self:
        kind = Int8Transformer if "rotation" in weights else VisionTransformer
        preprocess = TypeAdapter(Preprocess).validate_python(about["preprocess"])
        return cls(nn.Identity(), preprocess, None, kind(**about["image"], weights=weights, pool=None))

    def frozen_frames(self, clips: Sequence[Clip], compute: Compute) -> Tensor:
        if compute not in self._transformers:
            self._transformers[compute] = self.layers.to(compute.for_own_layers)
        with torch.no_grad():
            chunks = map(self.preprocess.normalise, self._chunks(clips, compute.for_own_layers))
            return torch.cat([*map(self._transformers[compute].features, chunks)]).to(compute.device)

    def precision_under(self, compute: Compute) -> str:
        return INT8 if isinstance(self.layers, Int8Transformer) else compute.for_images.precision


def _file_of(identity: BackboneIdentity, compute: Compute, kind: str = "") -> Path:
    """A local model that has been edited gets another file, and so is loaded and checked again."""
    sources = Path(identity.name.removeprefix(LOCAL)).iterdir() if identity.name.startswith(LOCAL) else ()
    states = [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in sorted(sources) if file.is_file()]
    key = hashlib.sha256(json.dumps([identity.name, states]).encode()).hexdigest()[:16]
    folder = f"towers-v1-{identity.fingerprint}{kind}" + f"-{INT8}" * (compute.image_precision == INT8)
    return cache_folder() / folder / f"{key}.safetensors"


def _write(file: Path, encoder: ImageEncoder, compute: Compute, text: TextTower | None = None) -> None:
    """A tower that needs its library is not written."""
    image = encoder.tower
    if not (image.blocks and image.takes_changes) or image.transformer(CPU).pool:
        return
    layers = image.layers_for(Compute(image_precision=INT8) if compute.image_precision == INT8 else CPU)
    towers: dict[str, Transformer] = {"image": layers, **({"text": text} if text else {})}
    about: dict[str, Any] = {side: _plain_fields(tower) for side, tower in towers.items()}
    about["frame"] = {name: getattr(text.tokenizer, name) for name in _FRAME} if text else None
    about["preprocess"] = asdict(image.preprocess)
    weights = {
        f"{side}/{name}": each.clone(memory_format=torch.contiguous_format)
        for side, tower in towers.items()
        for name, each in tower.weights.items()
    }
    label_folder(file.parent.name, f"the weights of {encoder.identity.name}, ready to load")
    with replacing_atomically(file) as partial:
        safetensors.torch.save_file(weights, partial, {"about": json.dumps(about)})
        partial.chmod(file.parent.stat().st_mode & 0o666)  # safetensors lets only the owner read
    for other in file.parent.glob(f"{'[0-9a-f]' * 16}.safetensors"):  # the same weights, as they were named before
        if other != file:
            other.unlink(missing_ok=True)


def _plain_fields(tower: Transformer) -> dict[str, Any]:
    values = {each.name: getattr(tower, each.name) for each in fields(tower)}
    return {name: value for name, value in values.items() if isinstance(value, int | float | str)} | {"packs": False}


def _read(file: Path) -> tuple[dict[str, Any], dict[str, dict[str, Tensor]]]:
    weights: dict[str, dict[str, Tensor]] = {"text": {}, "image": {}}
    with safetensors.safe_open(file, "pt") as opened:
        about = json.loads(opened.metadata()["about"])
        for key in opened.offset_keys():
            side, name = key.split("/")
            weights[side][name] = opened.get_tensor(key)
    return about, weights


def _tokenizer(frame: dict[str, Any], fingerprint: str, copy: str, original: Callable[[], Backbone]) -> Tokenizer:
    def encode(text: str) -> list[int]:
        with open_cache("tokens-v1", "the tokens of class names", must_keep=False) as known:
            key = json.dumps([fingerprint, copy, text]).encode()
            with suppress(ValueError):  # it is not there, or is damaged
                return _IDS.validate_json(known.get(key) or b"")
            ids = list(original().text.tokenizer.encode(text))
            known.discard(key)
            known.add([(key, _IDS.dump_json(ids))])
        return ids

    frame = frame | {"start": tuple(frame["start"])}
    return Tokenizer(
        **frame,
        library_encode=encode,
        library_decode=lambda ids: original().text.tokenizer.spell(*ids),
    )
