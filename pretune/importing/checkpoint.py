"""A checkpoint is read without running anything that it names.

It is read with `torch.load(weights_only=True)`, and there is no unrestricted mode. Dassl's optimisers and schedulers
become inert stand-ins. A file that refers to any other Python object, besides tensors and plain data, is refused. A
leading `module.` is dropped from the keys, and half precision becomes float32.
"""

import re
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pretune.errors import InputError, some
from pretune.paths import user_path

_POINTER = "checkpoint"
"""The text file in which Dassl names its latest save."""
_WANTED = "Give a model.pth.tar-N or a model-best.pth.tar as training wrote it"


@dataclass(frozen=True)
class Checkpoint:
    """The weights that other code saved, under that code's own keys."""

    path: Path
    tensors: dict[str, Tensor]
    epoch: int | None


class _Inert:
    """Takes the place of an object that a prompt does not need, and keeps nothing of it."""

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, _: object) -> None:
        pass


def _empty_dict(*_: object) -> dict[object, object]:
    """The restricted unpickler sets items on a plain dict, but on no subclass of it."""
    return {}


# The warm-up scheduler's state holds the scheduler that follows it, and that one holds the optimiser.
_UNNEEDED = (
    *(f"torch.optim.lr_scheduler.{name}" for name in ("CosineAnnealingLR", "StepLR", "MultiStepLR")),
    *(f"torch.optim.{name.lower()}.{name}" for name in ("SGD", "Adam", "AdamW", "RMSprop")),
    "dassl.optim.radam.RAdam",
    # A validation score may be a NumPy number.
    *("numpy.dtype", "numpy.core.multiarray.scalar", "numpy._core.multiarray.scalar"),
)
_STAND_INS: list[Any] = [
    *((_Inert, name) for name in _UNNEEDED),
    *((_empty_dict, name) for name in ("collections.defaultdict", "builtins.dict")),
]


def read_checkpoint(typed: str | Path) -> Checkpoint:
    path = _find(user_path(typed))
    saved = _unpickle(path)
    state = saved.get("state_dict") if isinstance(saved, dict) else None
    if not isinstance(state, dict) or not state:
        raise InputError(f"{path} has no state_dict with weights in it. {_WANTED}.")
    if odd := [str(key) for key, value in state.items() if not (isinstance(key, str) and isinstance(value, Tensor))]:
        raise InputError(f"The state_dict of {path} holds more than named tensors: {some(odd)}. {_WANTED}.")
    # DataParallel's prefix. It is stripped only in front: PRE's MLP has a `module` of its own.
    tensors = {key.removeprefix("module."): value.detach() for key, value in state.items()}
    if len(tensors) < len(state):
        raise InputError(f"{path} has some weights twice, with and without 'module.' in front. {_WANTED}.")
    return Checkpoint(path, tensors, saved["epoch"] if type(saved.get("epoch")) is int else None)


def _find(path: Path) -> Path:
    if not path.exists():
        raise InputError(f"There is no checkpoint at {path}. {_WANTED}, or its folder.")
    if path.is_file():
        return _named_by(path) if path.name == _POINTER else path
    pointers = [each for each in (path / _POINTER, *sorted(path.glob(f"*/{_POINTER}"))) if each.is_file()]
    if len(pointers) == 1 or path / _POINTER in pointers:
        return _named_by(pointers[0])
    if pointers:
        folders = [each.parent.name for each in pointers]
        raise InputError(f"{path} holds several models: {some(folders)}. Give the folder of one.")
    saves = sorted(str(each.relative_to(path)) for depth in ("", "*/") for each in path.glob(f"{depth}model*.pth.tar*"))
    remedy = f"Give one of its files: {some(saves)}" if saves else _WANTED
    raise InputError(f"{path} has no file named '{_POINTER}' to say which save is the latest. {remedy}.")


def _named_by(pointer: Path) -> Path:
    name = pointer.read_text(encoding="utf-8", errors="replace").strip()
    for sibling in pointer.parent.iterdir():
        if sibling.name == name.rpartition("/")[2] and sibling.is_file():
            return sibling
    raise InputError(f"{pointer} names {name[:80]!r}, which is not beside it. {_WANTED}.")


def _unpickle(path: Path) -> Any:
    with path.open("rb") as file, torch.serialization.safe_globals(_STAND_INS), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            return torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:  # a damaged pickle raises nearly any type
            # torch's own message is not quoted, because it advises unrestricted loading.
            if named := re.search(r"GLOBAL ([\w.]+)", str(error)):
                raise InputError(
                    f"{path} refers to {named[1]}, which is no part of a known checkpoint and could run code. It was "
                    "not run. Ask the file's author for a copy that holds only {'state_dict': ...}."
                ) from error
            raise InputError(
                f"{path} is damaged, or is not a checkpoint of torch.save ({type(error).__name__}). {_WANTED}."
            ) from error
