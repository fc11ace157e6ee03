"""The one prompted text tower, into which every source's weights are loaded."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint

from pretune.backbone.compute import tokens_a_chunk
from pretune.backbone.packing import Attention, Packing, pack_bidirectional, pack_causal
from pretune.backbone.tokenizer import Ids, Tokenizer
from pretune.backbone.transformer import UNCHANGED, Changes, Transformer


@dataclass(frozen=True)
class Inserted:
    """The places of `Changes.tokens` in a chunk. They are there from the start, and unseen until their first layer."""

    tokens: Tensor
    numbers: Tensor
    attention_before: Attention


@dataclass(frozen=True)
class Chunk:
    """Sentences that pass through the tower together."""

    frozen: Tensor  # [tokens, width]: position embeddings, plus the token's own outside the slots; or a later state
    slot_tokens: Tensor  # the tokens that are context vectors
    slot_numbers: Tensor  # and which vector each of them is
    slot_owners: Tensor  # and whose sentence it stands in
    read: Tensor
    copies: int  # how many contexts may pass through it together
    attention: Attention
    read_attention: Attention
    inserted: Inserted | None = None
    start: int = 0  # the layer that `frozen` enters
    below: "Chunk | None" = None  # the same sentences, sharing their slots, for the layers before `OwnVectors`
    places_below: Tensor | None = None  # where each token stands in that

    @classmethod
    def joined(cls, chunks: Sequence[Self], slots: Sequence[int]) -> Self:
        """Return plain chunks as one, whose context is all of theirs, of so many slots each, end to end."""
        tokens, sentences = [len(chunk.frozen) for chunk in chunks], [len(chunk.read) for chunk in chunks]

        def shifted(places: Iterable[Tensor], sizes: Sequence[int]) -> Tensor:
            return torch.cat([each + sum(sizes[:at]) for at, each in enumerate(places)])

        return cls(
            frozen=torch.cat([chunk.frozen for chunk in chunks]),
            slot_tokens=shifted((chunk.slot_tokens for chunk in chunks), tokens),
            slot_numbers=shifted((chunk.slot_numbers for chunk in chunks), slots),
            slot_owners=shifted((chunk.slot_owners for chunk in chunks), sentences),
            read=shifted((chunk.read for chunk in chunks), tokens),
            copies=1,
            attention=Attention.joined([chunk.attention for chunk in chunks], tokens, tokens),
            read_attention=Attention.joined([chunk.read_attention for chunk in chunks], sentences, tokens),
        )


@dataclass(frozen=True)
class OwnVectors:
    """Vectors of each sentence's own, which overwrite its slots before one layer."""

    layer: int
    """Counted from 0."""
    vectors: Tensor
    """[sentences, slots, width]"""


@dataclass(frozen=True)
class FrozenStates:
    """Sentences without slots, as they enter one layer."""

    layer: int
    states: list[Tensor]
    """For each sentence, [positions, width]."""


@dataclass(frozen=True, kw_only=True)
class TextTower(Transformer):
    """Its sentences may hold context vectors among their tokens, whose embeddings are the weight `tokens`."""

    tokenizer: Tokenizer
    causal: bool
    reads_last_position: bool
    """Whether the feature is read at the last padded position, as SigLIP's is, rather than at the end token."""
    logit_scale: float

    def embed(self, ids: Sequence[int]) -> Tensor:
        return self.weights["tokens"][list(ids)]

    def prepare(
        self,
        sentences: Sequence[Ids],
        max_tokens: int | None = None,
        *,
        apart: bool = False,
        inserted: int = 0,
        start: FrozenStates | None = None,
    ) -> list[Chunk]:
        """Do all the work on unframed sentences that does not depend on the context.

        `apart` allows `OwnVectors`, and `inserted` so many `Changes.tokens`. A `start` spares the layers below it.
        """
        max_tokens = max_tokens or tokens_a_chunk(self.width, self.layers, self.compute)
        rows, chunks, first = self._rows(sentences, inserted), [], 0
        for packing in self._packings(rows, max_tokens, inserted, apart=apart):
            own = slice(first, first + len(packing.read))
            first = own.stop
            chunk = self._chunk(packing, max_tokens, inserted, start and replace(start, states=start.states[own]))
            if apart and self.causal:
                [shared] = pack_causal(rows[own], len(packing.ids))
                places = torch.tensor(shared.places_of(packing), device=self.compute.device)
                chunk = replace(chunk, below=self._chunk(shared, max_tokens, inserted), places_below=places)
            chunks.append(chunk)
        return chunks

    def frozen_states(self, sentences: Sequence[Ids], layer: int) -> FrozenStates:
        max_tokens, states = tokens_a_chunk(self.width, self.layers, self.compute), []
        for packing in self._packings(self._rows(sentences), max_tokens):
            chunk = self._chunk(packing, max_tokens)
            x = chunk.frozen[None]
            for below in range(layer):
                x = self._layer(below, x, chunk.attention, UNCHANGED)
            states += packing.sentences(x[0])
        return FrozenStates(layer, states)

    def encode(
        self,
        chunks: list[Chunk],
        context: Tensor | None = None,
        deep: Tensor | None = None,
        own: OwnVectors | None = None,
        changes: Changes = UNCHANGED,
    ) -> Tensor:
        """Return the sentences' unnormalised features.

        A context of [slots, width] gives [sentences, features]. One for each image, [images, slots, width], gives
        [images, sentences, features]. `deep`, [layers, slots, width], overwrites the slots from the second layer on.

        Only the last pass keeps its activations. The others are computed again, one at a time, during the backward
        pass, so the gradient is exact and memory grows with neither the sentences nor the images.
        """
        if context is None or context.dim() == 2:
            one = chunks[0].frozen[:0] if context is None else context
            return self.encode(chunks, one[None], deep, own, changes)[0]
        once = partial(self._encode_chunk, changes=self._ready(changes))
        again = partial(checkpoint, once, use_reentrant=False, preserve_rng_state=bool(changes.additions))
        features, first = [], 0
        for chunk in chunks:
            its_own = own and replace(own, vectors=own.vectors[first : first + len(chunk.read)])
            first += len(chunk.read)
            *earlier, last = context.split(chunk.copies)
            run = once if chunk is chunks[-1] else again
            passes = [again(chunk, part, deep, its_own) for part in earlier]
            features.append(torch.cat([*passes, run(chunk, last, deep, its_own)]))
        return torch.cat(features, dim=1)

    def _rows(self, sentences: Sequence[Ids], inserted: int = 0) -> list[Ids]:
        """Frame the sentences, and pad them up to the token that is read."""
        frame = self.tokenizer
        rows = [(*frame.start, *[frame.pad] * inserted, *sentence, frame.end) for sentence in sentences]
        return [self._padded(row, inserted) for row in rows] if self.reads_last_position else rows

    def _padded(self, row: Ids, inserted: int) -> Ids:
        return row + (self.tokenizer.pad,) * (self.tokenizer.positions + inserted - len(row))

    def _packings(
        self, rows: list[Ids], max_tokens: int, inserted: int = 0, *, apart: bool = False
    ) -> Iterator[Packing]:
        if self.causal:
            return pack_causal(rows, max_tokens, share_slots=not apart)
        return pack_bidirectional(
            [self._padded(row, inserted) for row in rows], [len(row) - 1 for row in rows], max_tokens
        )

    def _chunk(self, packing: Packing, max_tokens: int, inserted: int = 0, start: FrozenStates | None = None) -> Chunk:
        device = self.compute.device
        ids, owners = torch.tensor(packing.ids, device=device), torch.tensor(packing.owners, device=device)
        is_slot, attention = ids < 0, packing.attention.to(device)
        # Inserted tokens follow the start token, and leave the others their positions.
        positions = torch.tensor(packing.positions, device=device)
        numbers = positions - len(self.tokenizer.start)
        is_inserted = (numbers >= 0) & (numbers < inserted)
        positions = positions - numbers.clamp(0, inserted)
        if start:
            frozen = pad_sequence(start.states, batch_first=True)[owners.clamp(min=0), positions]
        else:
            words = self.weights["tokens"][ids.clamp(min=0)].masked_fill(is_slot[:, None], 0)
            frozen = words + self.weights["positions"][positions]
        places = None
        if inserted:
            places = Inserted(is_inserted.nonzero()[:, 0], numbers[is_inserted], attention.without(is_inserted))
        return Chunk(
            frozen=frozen,
            slot_tokens=is_slot.nonzero()[:, 0],
            slot_numbers=-1 - ids[is_slot],
            slot_owners=owners[is_slot],
            read=torch.tensor(packing.read, device=device),
            copies=max(1, max_tokens // len(ids)),
            attention=attention,
            read_attention=packing.read_attention.to(device),
            inserted=places,
            start=start.layer if start else 0,
        )

    def _encode_chunk(
        self, whole: Chunk, contexts: Tensor, deep: Tensor | None, own: OwnVectors | None, changes: Changes
    ) -> Tensor:
        chunk = whole.below or whole
        x = chunk.frozen.expand(len(contexts), -1, -1)  # [contexts, tokens, width]
        x = x.index_add(1, chunk.slot_tokens, contexts.index_select(1, chunk.slot_numbers))
        for layer in range(chunk.start, self.layers):
            if deep is not None and 1 <= layer <= len(deep):
                x = _overwritten(x, chunk.slot_tokens, deep[layer - 1], chunk.slot_numbers)
            if own and layer == own.layer:
                chunk = whole
                x = x if chunk.places_below is None else x.index_select(1, chunk.places_below)
                rows = chunk.slot_owners * own.vectors.shape[1] + chunk.slot_numbers
                x = _overwritten(x, chunk.slot_tokens, own.vectors.flatten(0, 1), rows)
            attention = chunk.attention
            if chunk.inserted and layer < changes.first:
                attention = chunk.inserted.attention_before
            elif chunk.inserted and changes.tokens is not None:
                places, numbers = chunk.inserted.tokens, chunk.inserted.numbers
                x = x.index_copy(1, places, changes.tokens_before(layer, x.index_select(1, places), numbers))
            if layer < self.layers - 1:
                x = self._layer(layer, x, attention, changes)
            else:
                x = self._layer(layer, x, chunk.read_attention, changes, chunk.read)
        return self._projected(self._norm("norm", x, changes), changes)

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


def _overwritten(x: Tensor, tokens: Tensor, vectors: Tensor, rows: Tensor) -> Tensor:
    """Return each copy of the list with those tokens replaced by these rows of the vectors."""
    return x.index_copy(1, tokens, vectors.index_select(0, rows).expand(len(x), -1, -1))
