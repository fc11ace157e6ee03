"""A second device, for machines without one. It answers to `cuda` or `mps`. Its tensors are the CPU's, but marked.

As a real card does, it refuses an operation that mixes its tensors with the host's. It also notes whatever would make
the host wait for it, and refuses the one product for which torch would need a C compiler.
"""

from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from pretune.backbone.compute import card_bytes

CARD = torch.device("cuda", 0)
_WAITING = {"_local_scalar_dense", "nonzero", "masked_select", "equal", "_unique2", "bincount", "_linalg_check_errors"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_GETTERS = {"device": CARD, "is_cuda": True, "is_cpu": False}


def on_card(value):
    return isinstance(value, torch.Tensor) and getattr(value.untyped_storage(), "on_card", False)


def _marked(result, *, is_on=True):
    for tensor in tree_leaves(result):
        if isinstance(tensor, torch.Tensor):
            tensor.untyped_storage().on_card = is_on
    return result


def _is_card(device):
    return str(device).startswith(("cuda", "mps"))


class _Transfers(TorchFunctionMode):
    """Plays whatever names a device."""

    def __init__(self, card):
        super().__init__()
        self.card, self.waits = card, card.waits

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(function, "__name__", "")
        if (
            name == "__get__"
            and (getter := getattr(function.__self__, "__name__", "")) in _GETTERS
            and on_card(args[0])
        ):
            return _GETTERS[getter]
        if function in (torch.Tensor.to, torch.Tensor.cpu):
            return self._moved(function, *args, **kwargs)
        if name in ("numpy", "__array__") and on_card(args[0]):
            raise TypeError("can't convert a tensor on the card to numpy")
        if name == "tolist" and on_card(args[0]):
            self.waits.append(name)
        if _is_card(kwargs.get("device")):
            return _marked(function(*args, **kwargs | {"device": "cpu"}))
        self.card.is_calling = any(map(on_card, tree_leaves((args, kwargs)))) and name not in (
            "__getitem__",
            "__setitem__",
        )
        try:
            return function(*args, **kwargs)
        finally:
            self.card.is_calling = False

    def _moved(self, function, tensor, *args, **kwargs):
        device, dtype = "cpu", None
        if function is torch.Tensor.to and args and isinstance(args[0], torch.Tensor):
            device, dtype = CARD if on_card(args[0]) else "cpu", args[0].dtype
        elif function is torch.Tensor.to:
            device, dtype, *_ = torch._C._nn._parse_to(*args, **kwargs)
        if device is None or _is_card(device) == on_card(tensor):
            return tensor.to(dtype or tensor.dtype)
        if on_card(tensor):
            self.waits.append("cpu")
        return _marked(tensor.to(dtype or tensor.dtype, copy=True), is_on=_is_card(device))


class _Operations(TorchDispatchMode):
    """Follows the marks through every operation, those of the backward pass included."""

    def __init__(self, card):
        super().__init__()
        self.card, self.waits = card, card.waits

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        name, kwargs = operation.overloadpacket.__name__, kwargs or {}
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        if name == "copy_" or not any(map(on_card, tensors)):
            result = operation(*args, **kwargs)
            # Inside a call, torch makes tensors beside those that it is given, and names no device that we hear.
            return _marked(result) if not tensors and self.card.is_calling else result
        if name in _INDEXING:  # whose indices may be the host's
            tensors = [args[0], *args[2:3]]
            self.waits += ["a mask" for index in args[1] if on_card(index) and index.dtype == torch.bool]
        if any(not on_card(each) and each.dim() and each.numel() for each in tensors):
            raise RuntimeError(f"Expected all tensors to be on the same device, in {name}")
        if name == "bmm" and args[0].shape[2] == 1:
            raise RuntimeError("Failed to find C compiler, for Triton's batched outer product")
        if name in _WAITING:
            self.waits.append(name)
        return _marked(operation(*args, **kwargs))


@contextmanager
def second_device():
    """Yield the list of waits, which grows."""
    card = SimpleNamespace(waits=[], is_calling=False)
    with pytest.MonkeyPatch.context() as patch, ExitStack() as modes:
        patch.setattr(torch.backends.cudnn, "is_acceptable", lambda tensor: False)
        patch.setattr(torch.cuda, "current_device", lambda: 0)
        patch.setattr(torch.cuda, "default_generators", (torch.Generator(),))
        patch.setattr(torch.cuda, "mem_get_info", lambda: (2**33, 2**33))
        patch.setattr(torch.cuda, "device_count", lambda: 1)
        modes.callback(card_bytes.cache_clear)
        for name in ("memory_reserved", "memory_allocated"):
            patch.setattr(torch.cuda, name, lambda: 0)
        modes.enter_context(_Transfers(card))
        modes.enter_context(_Operations(card))
        yield card.waits
