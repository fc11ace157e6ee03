"""What the labels so far say: which images to ask about next, how accurate the model is, and which labels look wrong.

The model is the classifier's first head. Images that it chooses are no fair sample, so a fifth of the groups is
reserved for chance. Every fifth question comes from those, and accuracy is judged on them alone.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pretune.data.dataset import CHOSEN, RANDOM
from pretune.decision.comparison import effective_count, share_interval
from pretune.labelling.herding import herded, suits, weights_of
from pretune.parts.core.arguments import Pool, Scored, Shots
from pretune.parts.core.parameter import Params
from pretune.parts.heads.kernel import Kernel
from pretune.training.task import FOLDS

RANDOM_ONE_IN = 5
UNANSWERED, WITHOUT_CLASS = -1, -2
# Herding's work grows with the square of this. Each screen looks at another sample of a larger folder.
_HERDED = 3000
# After so many answers for each class, one that has no label is taken to be absent, and is sought no more.
_SEEKING = 8

Rows = NDArray[np.intp]


@dataclass(frozen=True)
class Encoded:
    """Some of a folder's images, in an order that is as good as random."""

    images: Rows
    """Their numbers among all of the folder's."""
    pool: Pool
    groups: Rows
    """For each, the row of the first of its near-copies."""
    is_drawn: NDArray[np.bool_]
    """Whether its name's hash reserves it for chance."""


@dataclass(frozen=True)
class Guesser:
    """The head, before it has seen any label."""

    params: Params
    text: Tensor
    """The classes' unit features."""
    scale: float

    def fitted_to(self, shots: Pool, labels: Tensor) -> Callable[[Pool], Tensor]:
        """Return what gives any images their probabilities. Without labels, those are zero-shot's."""
        head = Kernel(self.params)
        if len(labels):
            head.fitted = head.fit(Shots.frozen(shots, labels, self.text, self.scale))

        def probabilities(images: Pool) -> Tensor:
            scored = Scored.frozen(images, self.text, self.scale)
            return (head.scores(scored) if len(labels) else scored.logits).softmax(dim=1)

        return probabilities


@dataclass(frozen=True)
class Question:
    """An image to show, with the model's guess."""

    image: int
    guess: int
    confidence: float
    picked: str = ""


@dataclass(frozen=True)
class Accuracy:
    """In percent, with its 95% interval and the number of images that it rests on."""

    accuracy: float
    low: float
    high: float
    images: int


@dataclass(frozen=True)
class Advice:
    """The answers as they stand, with a place for each encoded image."""

    encoded: Encoded
    guesser: Guesser
    labels: Rows
    """A class, `UNANSWERED` or `WITHOUT_CLASS`."""
    is_random: NDArray[np.bool_]
    """Whether chance asked for its answer."""

    def questions(self, count: int, *, only_random: bool = False) -> list[Question]:
        """A longer list begins with the shorter one."""
        asked = ((row, RANDOM) for row in self._drawn()) if only_random else self._mixed()
        picks = dict(islice(asked, count))
        rows = np.array([*picks], np.intp)
        return self._questions(rows, self._probabilities(rows), [*picks.values()])

    def accuracy(self) -> Accuracy | None:
        """Each random image is judged by a head that saw neither it nor a near-copy."""
        rows = np.flatnonzero(self.is_random & (self.labels >= 0))
        if not len(rows):
            return None
        share = float(np.mean(self._held_out(rows).argmax(dim=1).numpy() == self.labels[rows]))
        low, high = share_interval(share, effective_count(np.ones(len(rows)), self.encoded.groups[rows]))
        return Accuracy(100 * share, low, high, len(rows))

    def suspects(self) -> list[Question]:
        """Return the labelled images that have a likelier class than their own, from the highest odds down."""
        rows = np.flatnonzero(self.labels >= 0)
        probabilities = self._held_out(rows)
        odds = (probabilities[range(len(rows)), self.labels[rows]] / probabilities.amax(dim=1)).numpy()
        wrong = odds.argsort(kind="stable")[: int((odds < 1).sum())]
        return self._questions(rows[wrong], probabilities[wrong], [""] * len(wrong))

    def _questions(self, rows: Rows, probabilities: Tensor, picks: list[str]) -> list[Question]:
        confidences, guesses = probabilities.max(dim=1)
        return [*map(Question, self.encoded.images[rows].tolist(), guesses.tolist(), confidences.tolist(), picks)]

    def _mixed(self) -> Iterator[tuple[int, str]]:
        streams = {CHOSEN: self._chosen(), RANDOM: self._drawn()}
        asked = int((self.labels != UNANSWERED).sum())
        while streams:
            asked += 1
            due = RANDOM if asked % RANDOM_ONE_IN == 0 else CHOSEN
            kind = due if due in streams else next(iter(streams))
            if (row := next(streams[kind], None)) is None:
                del streams[kind]
            else:
                yield row, kind

    def _drawn(self) -> Iterator[int]:
        groups = self.encoded.groups
        is_first = groups == np.arange(len(groups))
        return iter(np.flatnonzero(self._is_open & self._is_reserved & is_first).tolist())

    def _chosen(self) -> Iterator[int]:
        encoded, answered = self.encoded, np.flatnonzero(self.labels != UNANSWERED)
        rows = np.random.default_rng(len(answered)).permutation(np.flatnonzero(self._is_open))
        for first in range(0, len(rows), _HERDED):
            sample, earlier = rows[first : first + _HERDED], rows[:first]
            is_open = ~self._is_reserved[sample] & ~np.isin(encoded.groups[sample], encoded.groups[earlier])
            features, known = (encoded.pool.take(each).joined() for each in (sample, answered))
            weights, groups = weights_of(self._probabilities(sample)), torch.from_numpy(encoded.groups[sample])
            sought = self._sought(sample, len(answered))
            for place in herded(features, weights, known, groups, torch.from_numpy(is_open), sought):
                yield int(sample[place])

    def _sought(self, rows: Rows, answers: int) -> Tensor:
        """Return how well these images suit the name of each class that has no label. Such classes take turns."""
        classes = len(self.guesser.text)
        lacking = np.setdiff1d(np.arange(classes if answers < _SEEKING * classes else 0), self.labels)
        logits = Scored.frozen(self.encoded.pool.take(rows), self.guesser.text, self.guesser.scale).logits
        return suits(logits)[np.random.default_rng(answers).permutation(lacking)]

    @cached_property
    def _is_open(self) -> NDArray[np.bool_]:
        groups = self.encoded.groups
        return ~np.isin(groups, groups[self.labels != UNANSWERED])

    @cached_property
    def _is_reserved(self) -> NDArray[np.bool_]:
        return self.encoded.is_drawn[self.encoded.groups]

    @cached_property
    def _probabilities(self) -> Callable[[Rows], Tensor]:
        return self._fitted_to(self.labels >= 0)

    def _fitted_to(self, is_shot: NDArray[np.bool_]) -> Callable[[Rows], Tensor]:
        pool = self.encoded.pool
        head = self.guesser.fitted_to(pool.take(np.flatnonzero(is_shot)), torch.from_numpy(self.labels[is_shot]))
        return lambda rows: head(pool.take(rows))

    def _held_out(self, rows: Rows) -> Tensor:
        groups = self.encoded.groups
        by_class = rows[self.labels[rows].argsort(kind="stable")]
        dealt = [*dict.fromkeys(groups[by_class].tolist())]
        probabilities = torch.empty(len(rows), len(self.guesser.text))
        for fold in range(min(FOLDS, len(dealt))):
            is_out = np.isin(groups, dealt[fold::FOLDS])
            head = self._fitted_to((self.labels >= 0) & ~is_out)
            probabilities[torch.from_numpy(is_out[rows])] = head(rows[is_out[rows]])
        return probabilities
