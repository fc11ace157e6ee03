"""A Vision Transformer whose layers' products are done on 8-bit integers.

Plain rounding ruins such a model, since a few channels are far larger than the rest. Here the sums between the layers
are rotated, which spreads those channels over all (as in QuaRot: Ashkboos et al., 2024). What leaves a norm is then
bell-shaped with a known spread, and needs no calibration. What leaves the attention or the activation is scaled token
by token. So no image's feature depends on another image. The norms, the attention and the sums stay in floating point.
"""

import math
from dataclasses import dataclass, fields, replace
from functools import cache, cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from pretune.backbone.compute import Compute, bfloat16_is_fast, is_x86, linear
from pretune.backbone.packing import Attention
from pretune.backbone.transformer import ACTIVATIONS, Changes
from pretune.backbone.vision_transformer import VisionTransformer

_LARGEST_INPUT, _LARGEST_WEIGHT = 255, 127
# Without VNNI, a processor adds two neighbouring products in 16 bits, which a larger sum of weights would overflow.
_LARGEST_PAIR = 128
_STEPS_A_DEVIATION = 32
# The step that stands for 0. An activation goes only a little below that.
_SIGNED_ZERO, _ACTIVATED_ZERO = 128, 16
_ACTIVATED_LEAST = 0.28
_TINY = 1e-12
_FUSED = {
    None: ("none", ""),
    "gelu": ("gelu", "none"),
    "gelu_pytorch_tanh": ("gelu", "tanh"),
    "quick_gelu": ("swish", ""),
}


@dataclass(frozen=True)
class Int8Linear:
    """A linear layer and any activation, on inputs that are counted in steps from 0 to 255."""

    weight: Tensor
    scales: Tensor
    """What one step of each row of the weight stands for."""
    bias: Tensor | None = None
    activation: str | None = None

    def __call__(self, steps: Tensor, zero: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """Each of the three ways gives the same integers."""
        if torch.onnx.is_in_onnx_export():
            inputs = [steps, self.weight.T, torch.tensor(zero, dtype=torch.uint8)]
            shape = (*steps.shape[:-1], len(self.weight))
            sums = torch.onnx.ops.symbolic("MatMulInteger", inputs, dtype=torch.int32, shape=shape).float()
        elif steps.is_cpu and int8_works():
            return self.in_onednn(steps, zero, dtype)
        else:
            sums = (steps.float() - zero) @ self.weight.T.float()
        output = sums * self.scales if self.bias is None else sums * self.scales + self.bias
        return (ACTIVATIONS[self.activation](output) if self.activation else output).to(dtype)

    def in_onednn(self, steps: Tensor, zero: int, dtype: torch.dtype) -> Tensor:
        operation, algorithm = _FUSED[self.activation]
        weight, zeros = self._packed
        output: Tensor = torch.ops.onednn.qlinear_pointwise(
            steps, 1.0, zero, weight, self.scales, zeros, self.bias, 1.0, 0, dtype, operation, [], algorithm
        )
        return output

    @cached_property
    def _packed(self) -> tuple[Tensor, Tensor]:
        return torch.ops.onednn.qlinear_prepack(self.weight, None), torch.zeros(len(self.weight), dtype=torch.long)


@cache
def int8_works() -> bool:
    """The calls are private to torch, and so are tried once, on the largest products that there can be."""
    if not (is_x86() and torch.backends.mkldnn.is_available()):
        return False
    pair = [_LARGEST_WEIGHT, _LARGEST_PAIR - _LARGEST_WEIGHT]
    layer = Int8Linear(torch.tensor([pair * 32] * 2, dtype=torch.int8), torch.ones(2), torch.ones(2), "quick_gelu")
    try:
        output = layer.in_onednn(torch.full((2, 64), _LARGEST_INPUT, dtype=torch.uint8), _ACTIVATED_ZERO, torch.float32)
    except (AttributeError, RuntimeError):
        return False
    return bool((output == 32 * _LARGEST_PAIR * (_LARGEST_INPUT - _ACTIVATED_ZERO) + 1).all())


@dataclass(frozen=True, kw_only=True)
class Int8Transformer(VisionTransformer):
    """Its layers have no norms' weights, but a `.scales` for each linear one. It takes no prompts and no changes."""

    @classmethod
    def of(cls, exact: VisionTransformer) -> Self:
        weights = {name: weight for name, weight in exact.weights.items() if not name[0].isdigit()}
        weights["rotation"] = _rotated(torch.eye(exact.width))
        for layer in range(exact.layers):
            for name, norm in (("query", "norm1"), ("key_value", "norm1"), ("up", "norm2")):
                weights |= _reading(exact, f"{layer}.{name}", f"{layer}.{norm}")
            for name in ("out", "down"):
                weights |= _writing(exact, f"{layer}.{name}")
        return replace(cls(**{each.name: getattr(exact, each.name) for each in fields(exact)}), weights=weights)

    def to(self, compute: Compute) -> Self:
        if self.pool:
            self.pool.to(compute.device)
        return replace(self, weights={name: weight.to(compute.device) for name, weight in self.weights.items()})

    def _layer(
        self, layer: int, x: Tensor, attention: Attention, changes: Changes, read: Tensor | None = None
    ) -> Tensor:
        rotation = self.weights["rotation"]
        if layer == 0:
            x = linear(x, rotation.T)
        asking = normed = self._normed_steps(x)
        if read is not None:
            x, asking = x.index_select(1, read), normed.index_select(1, read)
        attended = self._attended(layer, asking, normed)
        step = attended.abs().amax(dim=-1, keepdim=True).clamp(min=_TINY) / (_LARGEST_INPUT - _SIGNED_ZERO)
        x = self._added(x, f"{layer}.out", attended, step, _SIGNED_ZERO)
        hidden = self._int8_linears[f"{layer}.up"](self._normed_steps(x), _SIGNED_ZERO)
        step = hidden.amax(dim=-1, keepdim=True) / (_LARGEST_INPUT - _ACTIVATED_ZERO)
        x = self._added(x, f"{layer}.down", hidden, step.clamp(min=_ACTIVATED_LEAST / _ACTIVATED_ZERO), _ACTIVATED_ZERO)
        return linear(x, rotation) if layer == self.layers - 1 else x

    def _normed_steps(self, x: Tensor) -> Tensor:
        spread, middle = (x.new_full([self.width], each) for each in (_STEPS_A_DEVIATION, _SIGNED_ZERO + 0.5))
        return _floored(functional.layer_norm(x, [self.width], spread, middle, self.norm_eps).clamp_(0, _LARGEST_INPUT))

    def _attended(self, layer: int, asking: Tensor, normed: Tensor) -> Tensor:
        """On a CPU, plain products in bfloat16 take a third of the time of torch's own attention."""
        is_reduced = normed.is_cpu and not torch.onnx.is_in_onnx_export() and bfloat16_is_fast()
        dtype = torch.bfloat16 if is_reduced else torch.float32
        queries = self._int8_linears[f"{layer}.query"](asking, _SIGNED_ZERO, dtype)
        keys, values = self._int8_linears[f"{layer}.key_value"](normed, _SIGNED_ZERO, dtype).chunk(2, dim=2)
        query, key, value = (
            each.unflatten(2, (self.heads, -1)).transpose(1, 2).contiguous() for each in (queries, keys, values)
        )
        attended: Tensor = (query @ key.mT).softmax(dim=-1) @ value
        return attended.transpose(1, 2).flatten(2).float()

    def _added(self, x: Tensor, name: str, inputs: Tensor, step: Tensor, zero: int) -> Tensor:
        """Add a linear layer's output to the sum. Each token has its own step, and the inputs are overwritten."""
        output = self._int8_linears[name](_floored(inputs.mul_(1 / step).add_(zero + 0.5)), zero)
        return output.mul_(step).add_(self.weights[f"{name}.bias"]).add_(x)

    @cached_property
    def _int8_linears(self) -> dict[str, Int8Linear]:
        names = (name.removesuffix(".scales") for name in self.weights if name.endswith(".scales"))
        return {
            name: Int8Linear(
                self.weights[f"{name}.weight"],
                self.weights[f"{name}.scales"],
                None if name.endswith(("out", "down")) else self.weights[f"{name}.bias"],
                self.activation if name.endswith("up") else None,
            )
            for name in names
        }


def _reading(exact: VisionTransformer, name: str, norm: str) -> dict[str, Tensor]:
    """Return the tensors of a layer that reads the rotated sum, with its norm's weights folded in."""
    weight, weights = exact.weights[f"{name}.weight"], exact.weights
    bias = weight @ weights[f"{norm}.bias"] + weights.get(f"{name}.bias", 0)
    factor = 1 / math.sqrt(exact.width // exact.heads) if name.endswith("query") else 1
    return _rounded(name, _rotated(weight * (weights[f"{norm}.weight"] * factor / _STEPS_A_DEVIATION)), factor * bias)


def _writing(exact: VisionTransformer, name: str) -> dict[str, Tensor]:
    """Return those of a layer that adds to it."""
    return _rounded(name, _rotated(exact.weights[f"{name}.weight"].T).T, _rotated(exact.weights[f"{name}.bias"]))


def _rounded(name: str, weight: Tensor, bias: Tensor) -> dict[str, Tensor]:
    singles, pairs = weight.abs().amax(dim=1), (weight[:, ::2] + weight[:, 1::2]).abs().amax(dim=1)
    scales = torch.maximum(singles / _LARGEST_WEIGHT, pairs / (_LARGEST_PAIR - 1)).clamp(min=_TINY)  # both may round up
    steps = (weight / scales[:, None]).round().to(torch.int8).contiguous()
    return {f"{name}.weight": steps, f"{name}.scales": scales, f"{name}.bias": bias}


def _floored(steps: Tensor) -> Tensor:
    """torch takes several times as long over one cast."""
    return steps.to(torch.int16).to(torch.uint8)


def _rotated(rows: Tensor) -> Tensor:
    """Shift each frequency by a fixed random phase. That keeps lengths and means, and so commutes with a norm."""
    width = rows.shape[-1]
    turns = np.random.RandomState(0).random_sample(width // 2 + 1)
    turns[[0, -1]] = 0
    phases = torch.from_numpy(np.exp(2j * np.pi * turns).astype(np.complex64))
    rotated: Tensor = torch.fft.irfft(torch.fft.rfft(rows) * phases, width)
    return rotated
