"""The layers of a frozen pre-norm Transformer, which both towers are made of, and what a trial may change in them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from pretune.backbone.compute import CPU, Compute, FrozenLinear, linear
from pretune.backbone.packing import Attention

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": functional.gelu,
    "gelu_pytorch_tanh": partial(functional.gelu, approximate="tanh"),
    "quick_gelu": functional.silu,  # on the weights of `folded`
}
_QUICK_GELU_SCALE = 1.702
_FOLDED = {"up.weight": _QUICK_GELU_SCALE, "up.bias": _QUICK_GELU_SCALE, "down.weight": 1 / _QUICK_GELU_SCALE}


def folded(weights: Mapping[str, Tensor], activation: str) -> dict[str, Tensor]:
    """QuickGELU is silu(s x) / s. With s moved into the layers on either side, it is one pass rather than three."""
    scales = {name: _scale_of(name, activation) for name in weights}
    return {name: weight if scales[name] == 1 else weight * scales[name] for name, weight in weights.items()}


def _scale_of(name: str, activation: str) -> float:
    return _FOLDED.get(name.partition(".")[2], 1) if activation == "quick_gelu" else 1


@dataclass(frozen=True)
class Changes:
    """What one trial puts in the place of a tower's own. They are an argument, so the tower itself stays as it is."""

    first: int
    """The lowest layer that differs, counted from 0."""
    weights: Mapping[str, Tensor] = field(default_factory=dict)
    additions: Mapping[str, Callable[[Tensor], Tensor]] = field(default_factory=dict)
    """By a linear layer's name: from its input to what is added to its output. They may draw random numbers."""
    tokens: Tensor | None = None
    """[layers from the first, tokens, width]: inserted before the first layer, and overwritten before each other."""
    token_head: Tensor | None = None
    """[feature width, width]: gives an image a second feature, from the mean of the inserted tokens."""
    renewal: float = 1
    """The share of later `tokens` in what overwrites the earlier ones."""

    def tokens_before(self, layer: int, earlier: Tensor, rows: Tensor | None = None) -> Tensor:
        """Return what enters a layer, or some `rows` of it, given [copies, tokens, width] from the one below."""
        assert self.tokens is not None
        own = self.tokens[layer - self.first]
        own = (own if rows is None else own.index_select(0, rows)).expand(earlier.shape[0], -1, -1)
        return own if self.renewal == 1 or layer == self.first else self.renewal * own + (1 - self.renewal) * earlier

    @property
    def inserted(self) -> int:
        return 0 if self.tokens is None else self.tokens.shape[1]


UNCHANGED = Changes(0)


@dataclass(frozen=True, kw_only=True)
class Transformer:
    """Frozen weights, and the arithmetic of one layer."""

    weights: dict[str, Tensor]
    """`positions`, and the `.weight` and `.bias` of `norm`, of `head` (which may be absent) and of each layer's
    `N.norm1`, `N.query`, `N.key_value`, `N.out`, `N.norm2`, `N.up` and `N.down`. They are `folded`."""
    layers: int
    heads: int
    activation: str
    norm_eps: float
    compute: Compute = CPU
    packs: bool = True
    """As in `FrozenLinear`."""

    @property
    def width(self) -> int:
        return self.weights["positions"].shape[1]

    @property
    def feature_width(self) -> int:
        return len(self.weights["head.weight"]) if "head.weight" in self.weights else self.width

    def to(self, compute: Compute) -> Self:
        """Move the tower. Only the layers' products drop in precision; the sums between them stay in float32."""
        if compute == self.compute:
            return self
        weights = {
            name: weight.to(compute.device, compute.dtype if name[0].isdigit() and "norm" not in name else None)
            for name, weight in self.weights.items()
        }
        return replace(self, weights=weights, compute=compute)

    def copy_of(self, name: str) -> Tensor:
        """Return a weight as the model's makers have it, which is the form that `Changes` takes."""
        return self.weights[name].float() / _scale_of(name, self.activation)

    def _ready(self, changes: Changes) -> Changes:
        weights = folded(changes.weights, self.activation)
        return replace(changes, weights={name: each.to(self.weights[name].dtype) for name, each in weights.items()})

    def _layer(
        self, layer: int, x: Tensor, attention: Attention, changes: Changes, read: Tensor | None = None
    ) -> Tensor:
        """Map [copies, tokens, width] to the same. Given the tokens that will be `read`, compute only those."""
        asking = normed = self._norm(f"{layer}.norm1", x, changes)
        if read is not None:
            x, asking = x.index_select(1, read), normed.index_select(1, read)
        queries = self._linear(f"{layer}.query", asking, changes)
        keys_values = self._linear(f"{layer}.key_value", normed, changes)
        x = x + self._linear(f"{layer}.out", attention(queries, keys_values, self.heads), changes)
        hidden = self._linear(f"{layer}.up", self._norm(f"{layer}.norm2", x, changes), changes)
        return x + self._linear(f"{layer}.down", ACTIVATIONS[self.activation](hidden), changes)

    def _projected(self, x: Tensor, changes: Changes) -> Tensor:
        return self._linear("head", x, changes) if "head.weight" in self.weights else x

    def _linear(self, name: str, x: Tensor, changes: Changes) -> Tensor:
        frozen = self._linears[name]
        if f"{name}.weight" in changes.weights:
            return linear(x, changes.weights[f"{name}.weight"], changes.weights.get(f"{name}.bias", frozen.bias))
        if name in changes.additions:
            output = frozen(x)
            return output + changes.additions[name](x).to(output.dtype)
        return frozen(x)

    @cached_property
    def _linears(self) -> dict[str, FrozenLinear]:
        names = (name.removesuffix(".weight") for name in self.weights if name.endswith(".weight"))
        return {
            name: FrozenLinear(self.weights[f"{name}.weight"], self.weights.get(f"{name}.bias"), self.packs)
            for name in names
        }

    def _norm(self, name: str, x: Tensor, changes: Changes) -> Tensor:
        weight, bias = (changes.weights.get(each, self.weights[each]) for each in (f"{name}.weight", f"{name}.bias"))
        return functional.layer_norm(x, weight.shape, weight, bias, self.norm_eps)


@dataclass(frozen=True)
class Anatomy:
    """One tower of a library's model."""

    views: dict[str, Tensor]
    """They share the model's memory, and have `Transformer`'s names, except that `key` and `value` are apart."""
    layers: int
    heads: int
    activation: str
    norm_eps: float
    pool: nn.Module | None = None

    def fields(self) -> dict[str, Any]:
        """Return those of a `Transformer` that computes the same."""
        weights = {}
        for name, view in self.views.items():
            if ".key." in name:
                value = self.views[name.replace(".key.", ".value.")]
                weights[name.replace(".key.", ".key_value.")] = torch.cat([view, value])
            elif ".value." not in name:
                weights[name] = view.contiguous()
        shape = {"layers": self.layers, "heads": self.heads, "norm_eps": self.norm_eps}
        return shape | {"weights": folded(weights, self.activation), "activation": self.activation}

    def scaled(self, scales: Mapping[str, Tensor]) -> Self:
        """Fold a factor for each output into some linear layers. Those are then no longer views."""
        weights = {f"{name}.weight": each[:, None] * self.views[f"{name}.weight"] for name, each in scales.items()}
        biases = {f"{name}.bias": each * self.views[f"{name}.bias"] for name, each in scales.items()}
        return replace(self, views=self.views | weights | biases)

    def overwrite(self, weights: Mapping[str, Tensor]) -> None:
        """Write `Changes.weights` into the library's model, which must be one that nothing else uses."""
        for name, weight in weights.items():
            names = [name.replace("key_value", half) for half in ("key", "value")] if "key_value" in name else [name]
            for own, rows in zip(names, weight.chunk(len(names)), strict=True):
                self.views[own].copy_(rows)


def named_weights(modules: Mapping[str, nn.Module], prefix: str = "") -> dict[str, Tensor]:
    """Return views of the modules' weights and biases."""
    return {
        f"{prefix}{name}.{kind}": weight.detach()
        for name, module in modules.items()
        for kind, weight in module.named_parameters()
    }


def split_attention(weight: Tensor, bias: Tensor, prefix: str) -> dict[str, Tensor]:
    """Return views of the query, key and value projections, of which a library has made one."""
    return {
        f"{prefix}{name}.{kind}": rows
        for kind, fused in (("weight", weight), ("bias", bias))
        for name, rows in zip(("query", "key", "value"), fused.detach().chunk(3), strict=True)
    }
