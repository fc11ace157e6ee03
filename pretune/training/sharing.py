"""Steps of several trainers in one pass through the text tower.

With few classes, a pass spends its time on fetching the tower's weights, or on a GPU on launching kernels, and more
tokens cost little. So training is written as generators, which pause at each step until its pass has been made.
"""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

from pretune.backbone.compute import tokens_a_chunk
from pretune.backbone.text_tower import Chunk, TextTower

_Returned = TypeVar("_Returned")

# A search's few lengths of context recur in few orders.
_JOINED_KEPT = 8

_Pause = TypeVar("_Pause")
_Result = TypeVar("_Result")


@dataclass(frozen=True)
class Step:
    """A trainer's step, from where its context is ready to where its weights have their gradients."""

    chunk: Chunk
    context: Tensor
    loss_of: Callable[[Tensor], Tensor]
    """From its sentences' raw features to what is differentiated."""


Work = Generator[list[Step], None, _Returned]
"""It yields steps, and goes on once they are taken. Work that shares nothing never yields."""


class SharedPasses:
    """Takes steps together. No step's numbers reach another's, even if they are NaN."""

    def __init__(self, tower: TextTower) -> None:
        self._tower = tower
        self._joined: dict[tuple[int, ...], tuple[list[Chunk], Chunk]] = {}

    def take(self, steps: Sequence[Step]) -> None:
        for group in self._groups(steps):
            chunk, context = self._chunk_of(group), torch.cat([step.context for step in group])
            features = self._tower.encode([chunk], context).split([len(step.chunk.read) for step in group])
            torch.autograd.backward([step.loss_of(own) for step, own in zip(group, features, strict=True)])

    def finish(self, work: Work[_Returned]) -> _Returned:
        """Do some work without waiting for any other."""
        while True:
            try:
                steps = next(work)
            except StopIteration as end:
                result: _Returned = end.value
                return result
            self.take(steps)

    def _groups(self, steps: Sequence[Step]) -> Iterator[list[Step]]:
        room = tokens_a_chunk(self._tower.width, self._tower.layers, self._tower.compute)
        group, tokens = list[Step](), 0
        for step in steps:
            if group and tokens + len(step.chunk.frozen) > room:
                yield group
                group, tokens = [], 0
            group.append(step)
            tokens += len(step.chunk.frozen)
        yield group

    def _chunk_of(self, steps: list[Step]) -> Chunk:
        chunks = [step.chunk for step in steps]
        key = tuple(map(id, chunks))
        if key not in self._joined:
            if len(self._joined) == _JOINED_KEPT:
                del self._joined[next(iter(self._joined))]
            # The chunks are kept too, so that no other can get their ids.
            self._joined[key] = chunks, Chunk.joined(chunks, [len(step.context) for step in steps])
        return self._joined[key][1]


def side_by_side(works: Sequence[Work[_Returned]]) -> Work[list[_Returned]]:
    """Return several pieces of work as one, whose steps come together."""
    results: dict[int, _Returned] = {}
    while len(results) < len(works):
        steps = []
        for at, work in enumerate(works):
            try:
                steps += [] if at in results else next(work)
            except StopIteration as end:
                results[at] = end.value
        if steps:
            yield steps
    return [results[at] for at in range(len(works))]


@contextmanager
def seeded(seed: int, device: str) -> Iterator[None]:
    """Give a block its own random numbers, and leave the caller's as they were."""
    generators = _generators(device)
    outer = [generator.get_state() for generator in generators]
    for generator in generators:
        generator.manual_seed(seed)
    try:
        yield
    finally:
        _swap(generators, outer)


def seeded_work(work: Generator[_Pause, None, _Result], seed: int, device: str) -> Generator[_Pause, None, _Result]:
    """Do the same for a generator, whatever draws numbers while it is paused."""
    generators = _generators(device)
    with seeded(seed, device):
        own = [generator.get_state() for generator in generators]
    while True:
        outer = _swap(generators, own)
        try:
            pause = next(work)
        except StopIteration as end:
            result: _Result = end.value
            return result
        finally:
            own = _swap(generators, outer)
        yield pause


def _generators(device: str) -> list[torch.Generator]:
    if device != "cuda":
        return [torch.default_generator]
    card = torch.cuda.current_device()  # which also creates the cards' generators
    return [torch.default_generator, torch.cuda.default_generators[card]]


def _swap(generators: list[torch.Generator], states: list[torch.Tensor]) -> list[torch.Tensor]:
    before = [generator.get_state() for generator in generators]
    for generator, state in zip(generators, states, strict=True):
        generator.set_state(state)
    return before
