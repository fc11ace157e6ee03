"""A network for each token, trained by SGD without ever writing to its large matrices.

A matrix that sees one token gets a gradient of rank one: its output's gradient g times its input x. SGD is linear in
the gradients, momentum and weight decay included. So after any number of steps the matrix is

    a W + sum over the steps t of c[t] g[t] x[t]^T,

where W is its first value, and a and c follow SGD too: a from 1 without a gradient, and c[t] from 0 with a gradient of
1 in step t alone. A step then reads each matrix twice, where plain SGD passes over it eight times.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from pretune.process import release_freed_memory

Product = Callable[["LoneLinear", Tensor], Tensor]


class LoneLinear(nn.Module):
    """A linear layer for each token, as its first weights and all that has passed through it."""

    first: Tensor
    inputs: Tensor
    gradients: Tensor

    def __init__(self, weights: Sequence[Tensor], steps: int) -> None:
        """The weights are used up."""
        super().__init__()
        (outputs, inputs), tokens = weights[0].shape, len(weights)
        # Not in a checkpoint, since the seed gives them again.
        self.register_buffer("first", torch.stack([*weights]).detach(), persistent=False)
        for weight in weights:  # or the separate networks and their copy would be in memory together
            weight.data = torch.empty(0)
        release_freed_memory()
        self.register_buffer("inputs", torch.zeros(tokens, steps, inputs))
        self.register_buffer("gradients", torch.zeros(tokens, steps, outputs))


class LoneTokens(nn.Module):
    """Maps [tokens, width] to the same. A subclass says what lies between its `LoneLinear` layers."""

    step: Tensor

    def __init__(self, steps: int) -> None:
        super().__init__()
        self.a, self.c = nn.Parameter(torch.ones(1)), nn.Parameter(torch.zeros(steps))
        self.register_buffer("step", torch.zeros(1, dtype=torch.long))

    def encoded(self, x: Tensor, product: Product) -> Tensor:
        """Map [tokens, 1, width] to the same."""
        raise NotImplementedError

    def forward(self, tokens: Tensor) -> Tensor:
        step = self.step.clone() if self.training else None
        # A GPU would have to wait for the number of steps so far, and does not mind the zeros after them.
        c = self.c.detach()[: int(self.step) + 1] if self.step.is_cpu else self.c.detach()
        output = self.encoded(tokens[:, None], lambda layer, x: _Product.apply(x, layer, self.a.detach(), c, step))[
            :, 0
        ]
        if step is None:
            return output
        self.step += 1
        return _Counted.apply(output, self.a, self.c, step)  # type: ignore[no-any-return]


class LoneTransformers(LoneTokens):
    """A lone token attends to itself alone, so the query and key weights have no part."""

    def __init__(self, networks: Sequence[Any], steps: int) -> None:
        super().__init__(steps)
        self.layers = nn.ModuleList(_TransformerLayers(alike, steps) for alike in zip(*networks, strict=True))
        first = networks[0][0]
        width, self._dropout = first.linear1.in_features, first.dropout.p
        self._mask_sizes = [first.self_attn.num_heads, width, first.linear1.out_features, width]

    def encoded(self, x: Tensor, product: Product) -> Tensor:
        for layer, masks in zip(self.layers, self._masks(x), strict=True):
            x = layer(x, product, masks)
        return x

    def _masks(self, x: Tensor) -> list[Sequence[Tensor]]:
        """Return each layer's four dropout masks, drawn in the order in which separate networks would draw them."""
        ones = x.new_ones(len(x), len(self.layers), sum(self._mask_sizes))
        if self.training and self._dropout:
            pieces = (piece for row in ones.flatten(0, 1) for piece in row.split(self._mask_sizes))
            ones = torch.cat([functional.dropout(piece, self._dropout) for piece in pieces]).view_as(ones)
        return [own.split(self._mask_sizes, dim=2) for own in ones.split(1, dim=1)]


class _TransformerLayers(nn.Module):
    """Each token's `nn.TransformerEncoderLayer` at one depth."""

    def __init__(self, layers: Sequence[Any], steps: int) -> None:
        super().__init__()
        self.value = LoneLinear([layer.self_attn.in_proj_weight.detach().chunk(3)[2] for layer in layers], steps)
        self.out, self.up, self.down = (
            LoneLinear([layer.get_parameter(f"{name}.weight") for layer in layers], steps)
            for name in ("self_attn.out_proj", "linear1", "linear2")
        )
        self.value_bias = _stacked([layer.self_attn.in_proj_bias.chunk(3)[2] for layer in layers])
        self.out_bias, self.up_bias, self.down_bias, self.scale1, self.shift1, self.scale2, self.shift2 = (
            _stacked([layer.get_parameter(name) for layer in layers])
            for name in (
                *("self_attn.out_proj.bias", "linear1.bias", "linear2.bias"),
                *("norm1.weight", "norm1.bias", "norm2.weight", "norm2.bias"),
            )
        )

    def forward(self, x: Tensor, product: Product, masks: Sequence[Tensor]) -> Tensor:
        of_heads, after_attention, of_hidden, at_end = masks
        width = x.shape[-1]
        values = product(self.value, x) + self.value_bias
        attended = values * of_heads.repeat_interleave(width // of_heads.shape[-1], dim=-1)
        x = x + after_attention * (product(self.out, attended) + self.out_bias)
        x = functional.layer_norm(x, [width]) * self.scale1 + self.shift1
        hidden = of_hidden * (product(self.up, x) + self.up_bias).relu()
        x = x + at_end * (product(self.down, hidden) + self.down_bias)
        return functional.layer_norm(x, [width]) * self.scale2 + self.shift2


class LoneLstms(LoneTokens):
    """One-layer LSTMs take their only step from zeros, so the recurrent weights and forgetting have no part."""

    def __init__(self, networks: Sequence[Any], steps: int) -> None:
        super().__init__(steps)

        def both_ways(name: str) -> list[Tensor]:
            return [torch.cat([getattr(each, f"{name}_l0"), getattr(each, f"{name}_l0_reverse")]) for each in networks]

        self.gates = LoneLinear(both_ways("weight_ih"), steps)
        self.input_bias, self.state_bias = _stacked(both_ways("bias_ih")), _stacked(both_ways("bias_hh"))

    def encoded(self, x: Tensor, product: Product) -> Tensor:
        gates = product(self.gates, x) + self.input_bias + self.state_bias
        admit, _, candidate, emit = gates.unflatten(-1, (2, 4, -1)).unbind(-2)
        states: Tensor = emit.sigmoid() * (admit.sigmoid() * candidate.tanh()).tanh()
        return states.flatten(-2)


def _stacked(vectors: Sequence[Tensor]) -> nn.Parameter:
    return nn.Parameter(torch.stack([*vectors]).detach()[:, None])


def _row_sums(weights: Tensor, matrices: Tensor) -> Tensor:
    """Return `weights @ matrices` for [tokens, 1, rows]. On a CPU, this way reads them a third faster."""
    if not matrices.is_cpu:
        return weights @ matrices
    rows = torch.arange(weights.numel()).view(len(weights), -1)
    return functional.embedding_bag(rows, matrices.flatten(0, 1), per_sample_weights=weights[:, 0], mode="sum")[:, None]


class _Product(torch.autograd.Function):
    """In a step, it also writes down the layer's input and its output's gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: LoneLinear, a: Tensor, c: Tensor, step: Tensor | None) -> Tensor:
        ctx.given = layer, a, c, step
        if step is not None:
            layer.inputs.index_copy_(1, step, x)
        inputs, gradients = layer.inputs[:, : len(c)], layer.gradients[:, : len(c)]
        return a * (layer.first @ x.mT).mT + (c * (inputs @ x.mT).mT) @ gradients  # twice as fast as x @ first.mT

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        layer, a, c, step = ctx.given
        layer.gradients.index_copy_(1, step, gradient)
        inputs, gradients = layer.inputs[:, : len(c)], layer.gradients[:, : len(c)]
        return (
            a * _row_sums(gradient, layer.first) + (c * (gradients @ gradient.mT).mT) @ inputs,
            None,
            None,
            None,
            None,
        )


class _Counted(torch.autograd.Function):
    """Passes the output on, and gives a and c their gradients."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, a: Tensor, c: Tensor, step: Tensor) -> Tensor:
        ctx.gradients = torch.zeros_like(a), torch.zeros_like(c).index_fill_(0, step, 1)
        return output.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return gradient, *ctx.gradients, None
