"""The one prompted text tower, into which every source's weights are loaded."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property, partial
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from pretune.backbone.compute import CPU, Compute, tokens_a_chunk
from pretune.backbone.linear import FrozenLinear
from pretune.backbone.packing import Attention, Packing, pack_bidirectional, pack_causal
from pretune.backbone.tokenizer import Ids, Tokenizer

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": functional.gelu,
    "gelu_pytorch_tanh": partial(functional.gelu, approximate="tanh"),
    "quick_gelu": functional.silu,  # on the weights of `folded`
}
_QUICK_GELU_SCALE = 1.702


def folded(weights: dict[str, Tensor], activation: str) -> dict[str, Tensor]:
    """QuickGELU is silu(s x) / s. With s moved into the layers on either side, it is one pass rather than three."""
    scales = {"up.weight": _QUICK_GELU_SCALE, "up.bias": _QUICK_GELU_SCALE, "down.weight": 1 / _QUICK_GELU_SCALE}
    scaled = (name for name in weights if activation == "quick_gelu" and name.partition(".")[2] in scales)
    return weights | {name: weights[name] * scales[name.partition(".")[2]] for name in scaled}


@dataclass(frozen=True)
class Chunk:
    """Sentences that pass through the tower together."""

    frozen: Tensor  # [tokens, width]: position embeddings, plus the token's own outside the slots
    slot_tokens: Tensor  # the tokens that are context vectors
    slot_numbers: Tensor  # and which vector each of them is
    slot_owners: Tensor  # and whose sentence it stands in
    read: Tensor
    copies: int  # how many contexts may pass through it together
    attention: Attention
    read_attention: Attention
    below: "Chunk | None" = None  # the same sentences, sharing their slots, for the layers before `OwnVectors`
    places_below: Tensor | None = None  # where each token stands in that


@dataclass(frozen=True)
class OwnVectors:
    """Vectors of each sentence's own, which overwrite its slots before one layer."""

    layer: int
    """Counted from 0."""
    vectors: Tensor
    """[sentences, slots, width]"""


@dataclass(frozen=True)
class TextTower:
    """A frozen pre-norm Transformer whose sentences may hold context vectors among their tokens."""

    tokenizer: Tokenizer
    weights: dict[str, Tensor]
    """`tokens`, `positions`, and the `.weight` and `.bias` of `norm`, of `head` (which may be absent) and of each
    layer's `N.norm1`, `N.query`, `N.key_value`, `N.out`, `N.norm2`, `N.up` and `N.down`."""
    layers: int
    heads: int
    activation: str
    norm_eps: float
    causal: bool
    reads_last_position: bool
    """Whether the feature is read at the last padded position, as SigLIP's is, rather than at the end token."""
    logit_scale: float
    compute: Compute = CPU

    @property
    def width(self) -> int:
        return self.weights["tokens"].shape[1]

    @property
    def feature_width(self) -> int:
        return len(self.weights.get("head.weight", self.weights["tokens"].T))

    def to(self, compute: Compute) -> Self:
        """Move the tower. Only the layers' products drop in precision; the sums between them stay in float32."""
        if compute == self.compute:
            return self
        weights = {
            name: weight.to(compute.device, compute.dtype if name[0].isdigit() and "norm" not in name else None)
            for name, weight in self.weights.items()
        }
        return replace(self, weights=weights, compute=compute)

    def embed(self, ids: Sequence[int]) -> Tensor:
        return self.weights["tokens"][list(ids)]

    def prepare(self, sentences: Sequence[Ids], max_tokens: int | None = None, *, apart: bool = False) -> list[Chunk]:
        """Do all the work on unframed sentences that does not depend on the context. `apart` allows `OwnVectors`."""
        frame = self.tokenizer
        max_tokens = max_tokens or tokens_a_chunk(self.width, self.layers)
        rows = [(*frame.start, *sentence, frame.end) for sentence in sentences]
        reads = [frame.positions - 1 if self.reads_last_position else len(row) - 1 for row in rows]
        rows = [row + (frame.pad,) * (frame.positions - len(row)) for row in rows]
        if self.causal:
            rows = [row[: read + 1] for row, read in zip(rows, reads, strict=True)]
            if apart:
                return [*self._chunks_apart(rows, max_tokens)]
            packings = pack_causal(rows, max_tokens)
        else:
            packings = pack_bidirectional(rows, reads, max_tokens)
        return [self._embed_chunk(packing, max_tokens) for packing in packings]

    def encode(
        self,
        chunks: list[Chunk],
        context: Tensor | None = None,
        deep: Tensor | None = None,
        own: OwnVectors | None = None,
    ) -> Tensor:
        """Return the sentences' unnormalised features.

        A context of [slots, width] gives [sentences, features]. One for each image, [images, slots, width], gives
        [images, sentences, features]. `deep`, [layers, slots, width], overwrites the slots from the second layer on.

        Only the last pass keeps its activations. The others are computed again, one at a time, during the backward
        pass, so the gradient is exact and memory grows with neither the sentences nor the images.
        """
        if context is None or context.dim() == 2:
            return self.encode(chunks, (chunks[0].frozen[:0] if context is None else context)[None], deep, own)[0]
        again = partial(checkpoint, self._encode_chunk, use_reentrant=False, preserve_rng_state=False)
        features, first = [], 0
        for chunk in chunks:
            its_own = own and replace(own, vectors=own.vectors[first : first + len(chunk.read)])
            first += len(chunk.read)
            *earlier, last = context.split(chunk.copies)
            run = self._encode_chunk if chunk is chunks[-1] else again
            passes = [again(chunk, part, deep, its_own) for part in earlier]
            features.append(torch.cat([*passes, run(chunk, last, deep, its_own)]))
        return torch.cat(features, dim=1)

    def _chunks_apart(self, rows: list[Ids], max_tokens: int) -> Iterator[Chunk]:
        first = 0
        for packing in pack_causal(rows, max_tokens, share_slots=False):
            [shared] = pack_causal(rows[first : first + len(packing.read)], len(packing.ids))
            first += len(packing.read)
            places = torch.tensor(shared.places_of(packing), device=self.compute.device)
            chunk, below = (self._embed_chunk(each, max_tokens) for each in (packing, shared))
            yield replace(chunk, below=below, places_below=places)

    def _embed_chunk(self, packing: Packing, max_tokens: int) -> Chunk:
        device = self.compute.device
        ids = torch.tensor(packing.ids, device=device)
        is_slot = ids < 0
        words = self.weights["tokens"][ids.clamp(min=0)].masked_fill(is_slot[:, None], 0)
        return Chunk(
            frozen=words + self.weights["positions"][packing.positions],
            slot_tokens=is_slot.nonzero()[:, 0],
            slot_numbers=-1 - ids[is_slot],
            slot_owners=torch.tensor(packing.owners, device=device)[is_slot],
            read=torch.tensor(packing.read, device=device),
            copies=max(1, max_tokens // len(ids)),
            attention=packing.attention.to(device),
            read_attention=packing.read_attention.to(device),
        )

    def _encode_chunk(self, whole: Chunk, contexts: Tensor, deep: Tensor | None, own: OwnVectors | None) -> Tensor:
        chunk = whole.below or whole
        x = chunk.frozen.expand(len(contexts), -1, -1)  # [contexts, tokens, width]
        x = x.index_add(1, chunk.slot_tokens, contexts.index_select(1, chunk.slot_numbers))
        for layer in range(self.layers):
            if deep is not None and 1 <= layer <= len(deep):
                vectors = deep[layer - 1].index_select(0, chunk.slot_numbers)
                x = x.index_copy(1, chunk.slot_tokens, vectors.expand(len(x), -1, -1))
            if own and layer == own.layer:
                chunk = whole
                x = x if chunk.places_below is None else x.index_select(1, chunk.places_below)
                rows = chunk.slot_owners * own.vectors.shape[1] + chunk.slot_numbers
                vectors = own.vectors.flatten(0, 1).index_select(0, rows)
                x = x.index_copy(1, chunk.slot_tokens, vectors.expand(len(x), -1, -1))
            asking = normed = self._norm(f"{layer}.norm1", x)
            attention = chunk.attention
            if layer == self.layers - 1:
                x, asking = x.index_select(1, chunk.read), normed.index_select(1, chunk.read)
                attention = chunk.read_attention
            queries, keys_values = self._linear(f"{layer}.query", asking), self._linear(f"{layer}.key_value", normed)
            x = x + self._linear(f"{layer}.out", attention(queries, keys_values, self.heads))
            hidden = self._linear(f"{layer}.up", self._norm(f"{layer}.norm2", x))
            x = x + self._linear(f"{layer}.down", ACTIVATIONS[self.activation](hidden))
        x = self._norm("norm", x)
        return self._linear("head", x) if "head.weight" in self.weights else x

    def _linear(self, name: str, x: Tensor) -> Tensor:
        return self._linears[name](x)

    @cached_property
    def _linears(self) -> dict[str, FrozenLinear]:
        names = (name.removesuffix(".weight") for name in self.weights if name.endswith(".weight"))
        return {name: FrozenLinear(self.weights[f"{name}.weight"], self.weights.get(f"{name}.bias")) for name in names}

    def _norm(self, name: str, x: Tensor) -> Tensor:
        weight, bias = self.weights[f"{name}.weight"], self.weights[f"{name}.bias"]
        return functional.layer_norm(x, weight.shape, weight, bias, self.norm_eps)

    def __getstate__(self) -> dict[str, Any]:
        # Ray shares NumPy arrays between a node's workers without copying them, but copies tensors.
        state = {each.name: getattr(self, each.name) for each in fields(self)}
        return state | {"weights": {name: weight.numpy() for name, weight in self.weights.items()}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The given NumPy array is not writable")
            vars(self).update(
                state, weights={name: torch.from_numpy(array) for name, array in state["weights"].items()}
            )
