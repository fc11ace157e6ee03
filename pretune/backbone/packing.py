"""Which token positions a text tower must compute for a set of sentences, and which may attend to which.

The tower works on one flat list of tokens. Only attention needs to know where a sentence starts and ends, so it
alone gathers the tokens into groups of equal size.
"""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from pretune.backbone.tokenizer import Ids

# Attention costs the square of a group's size, and each group repeats the prefix. So many tokens behind it balance
# the two, once the group is filled up to whole vector registers, on which the softmax is much faster.
_OWN_TOKENS, _LANES = 20, 16
_SHARED, _NOBODY = -1, -2  # owners other than a sentence's number
# Not cuDNN's, which makes a plan for each shape that it meets, and packed text has many.
_FOR_ANY_SHAPE = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@dataclass(frozen=True)
class Attention:
    """Attention among a flat list of tokens. Without indices, the groups are consecutive runs of equal length."""

    groups: int
    query_index: Tensor | None = None  # [groups * queries a group]
    key_index: Tensor | None = None  # [groups * keys a group]
    mask: Tensor | None = None  # [groups, 1, queries a group, keys a group]
    output_index: Tensor | None = None  # [queries]

    def __call__(self, queries: Tensor, keys_values: Tensor, heads: int) -> Tensor:
        """Attend [copies, queries, width] to [copies, keys, 2 * width]. Each copy has a context of its own."""
        copies, _, width = queries.shape
        groups = copies * self.groups
        query = _select(queries, self.query_index).reshape(groups, -1, heads, width // heads)
        key, value = _select(keys_values, self.key_index).reshape(groups, -1, 2, heads, width // heads).unbind(2)
        mask = self.mask if self.mask is None or copies == 1 else self.mask.repeat(copies, 1, 1, 1)
        with sdpa_kernel(_FOR_ANY_SHAPE) if queries.is_cuda else nullcontext():
            attended = functional.scaled_dot_product_attention(
                query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2), mask
            )
        return _select(attended.transpose(1, 2).reshape(copies, -1, width), self.output_index)

    @classmethod
    def joined(cls, parts: Sequence[Self], queries: Sequence[int], keys: Sequence[int]) -> Self:
        """Return the attention of several lists that stand end to end, with so many queries and keys each."""
        groups = sum(part.groups for part in parts)
        masks = [part.mask for part in parts if part.mask is not None]
        if not masks:
            return cls(groups)
        height, width = (max(mask.shape[side] for mask in masks) for side in (2, 3))
        query_rows, key_rows, padded, outputs = [], [], [], []
        for at, (part, mask) in enumerate(zip(parts, masks, strict=True)):
            assert part.query_index is not None
            assert part.key_index is not None
            assert part.output_index is not None
            first_group = sum(each.groups for each in parts[:at])
            query_rows.append(_repeating_first(part.query_index.view(part.groups, -1), 1, height) + sum(queries[:at]))
            key_rows.append(_repeating_first(part.key_index.view(part.groups, -1), 1, width) + sum(keys[:at]))
            padded.append(functional.pad(_repeating_first(mask, 2, height), (0, width - mask.shape[3])))
            group, place = part.output_index // mask.shape[2], part.output_index % mask.shape[2]
            outputs.append((first_group + group) * height + place)
        query_index, key_index = torch.cat(query_rows).flatten(), torch.cat(key_rows).flatten()
        return cls(groups, query_index, key_index, torch.cat(padded), torch.cat(outputs))

    def without(self, is_hidden: Tensor) -> Self:
        """Return it with some keys, given as a mask of the list, out of every query's sight."""
        by_group = is_hidden if self.key_index is None else is_hidden[self.key_index]
        visible = ~by_group.view(self.groups, 1, 1, -1)
        return replace(self, mask=visible if self.mask is None else self.mask & visible)

    def to(self, device: str) -> Self:
        tensors = (self.query_index, self.key_index, self.mask, self.output_index)
        return type(self)(self.groups, *(None if tensor is None else tensor.to(device) for tensor in tensors))


@dataclass(frozen=True)
class Packing:
    """Some sentences as one flat list of tokens, with which of those may attend to which."""

    ids: list[int]
    positions: list[int]
    owners: list[int]
    """For each token, its sentence's number, unless all the sentences share it."""
    read: list[int]
    """For each sentence, the token whose state is its feature."""
    attention: Attention
    read_attention: Attention
    """For the last layer, where only the tokens that are read ask anything."""

    def sentences(self, x: Tensor) -> list[Tensor]:
        """Take the list's [tokens, width] apart into each sentence's [positions, width]."""
        owners = torch.tensor(self.owners, device=x.device)
        return [x[(owners == _SHARED) | (owners == owner)] for owner in range(len(self.read))]

    def places_of(self, other: Self) -> list[int]:
        """Return where each token stands here, of a packing of the same sentences that shares fewer tokens."""
        places = {token: place for place, token in enumerate(zip(self.owners, self.positions, strict=True))}
        tokens = zip(other.owners, other.positions, strict=True)
        return [places[(_SHARED, at) if (_SHARED, at) in places else (owner, at)] for owner, at in tokens]


def pack_bidirectional(rows: Sequence[Ids], read_positions: Sequence[int], max_tokens: int) -> Iterator[Packing]:
    """Every token sees the whole padded sentence, so no position can be shared or left out."""
    length = len(rows[0])
    size = max(1, max_tokens // length)
    for first in range(0, len(rows), size):
        chunk, reads = rows[first : first + size], read_positions[first : first + size]
        yield Packing(
            ids=[token for row in chunk for token in row],
            positions=list(range(length)) * len(chunk),
            owners=[index for index, row in enumerate(chunk) for _ in row],
            read=[index * length + position for index, position in enumerate(reads)],
            attention=Attention(len(chunk)),
            read_attention=Attention(len(chunk)),
        )


def pack_causal(rows: Sequence[Ids], max_tokens: int, *, share_slots: bool = True) -> Iterator[Packing]:
    """Compute the sentences' common prefix once, and behind it each one's own tokens up to the last, which is read."""
    columns = zip(*(row[:-1] for row in rows), strict=False)
    prefix = tuple(column[0] for column in takewhile(lambda column: len(set(column)) == 1, columns))
    if not share_slots:
        prefix = tuple(takewhile(lambda token: token >= 0, prefix))
    for tails in _fill([row[len(prefix) :] for row in rows], max_tokens):
        yield _pack_behind(prefix, tails)


def _pack_behind(prefix: Ids, tails: list[Ids]) -> Packing:
    ids, positions, owners = list(prefix), list(range(len(prefix))), [_SHARED] * len(prefix)
    read: list[int] = []
    members, readers = [], []
    for group in _fill(tails, _OWN_TOKENS + -(len(prefix) + _OWN_TOKENS) % _LANES):
        first_token, first_sentence = len(ids), len(read)
        for tail in group:
            ids += tail
            positions += range(len(prefix), len(prefix) + len(tail))
            owners += [len(read)] * len(tail)
            read.append(len(ids) - 1)
        members.append([*range(len(prefix)), *range(first_token, len(ids))])
        readers.append(list(range(first_sentence, len(read))))

    keys, real_keys, token_places = _pad(members)
    sentences, _, sentence_places = _pad(readers)
    owner, position = torch.tensor(owners), torch.tensor(positions)
    key_owner = owner[keys].where(real_keys, _NOBODY)[:, None, None, :]
    key_position = position[keys][:, None, None, :]

    def visible_to(queries: Tensor) -> Tensor:
        related = (key_owner == _SHARED) | (key_owner == owner[queries][:, None, :, None])
        return related & (key_position <= position[queries][:, None, :, None])

    return Packing(
        ids,
        positions,
        owners,
        read,
        Attention(len(members), keys.flatten(), keys.flatten(), visible_to(keys), token_places),
        Attention(
            len(members),
            sentences.flatten(),
            keys.flatten(),
            visible_to(torch.tensor(read)[sentences]),
            sentence_places,
        ),
    )


def _fill(rows: Sequence[Ids], max_tokens: int) -> Iterator[list[Ids]]:
    """Cut rows, in order, into runs of at most so many tokens. A longer row is a run of its own."""
    run: list[Ids] = []
    tokens = 0
    for row in rows:
        if run and tokens + len(row) > max_tokens:
            yield run
            run, tokens = [], 0
        run.append(row)
        tokens += len(row)
    yield run


def _pad(groups: list[list[int]]) -> tuple[Tensor, Tensor, Tensor]:
    """Return the groups as a matrix, which of its cells are real, and a cell of it for each of 0, 1, 2, ...

    A group is padded with its own first member: as a query that sees at least itself, so no softmax is empty.
    """
    size = max(map(len, groups))
    matrix = torch.tensor([group + group[:1] * (size - len(group)) for group in groups])
    real = torch.tensor([[column < len(group) for column in range(size)] for group in groups])
    places = {member: row * size + column for row, group in enumerate(groups) for column, member in enumerate(group)}
    return matrix, real, torch.tensor([places[member] for member in range(len(places))])


def _repeating_first(tensor: Tensor, dim: int, size: int) -> Tensor:
    """Pad a dimension as `_pad` does."""
    places = torch.arange(size, device=tensor.device)
    return tensor.index_select(dim, places * (places < tensor.shape[dim]))


def _select(rows: Tensor, index: Tensor | None) -> Tensor:
    return rows if index is None else rows.index_select(1, index)
