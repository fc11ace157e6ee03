"""One folder's images, classes and answers. The file of labels is all that it must remember."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from threading import RLock

import numpy as np
import torch
from torch import Tensor

from pretune.data.classes import plain, tidy
from pretune.data.dataset import CHOSEN, GIVEN, RANDOM
from pretune.errors import InputError
from pretune.labelling.advice import UNANSWERED, WITHOUT_CLASS, Accuracy, Advice, Encoded, Guesser, Question
from pretune.labelling.encoding import Encoding
from pretune.labelling.label_file import NONE_OF_THESE, SKIPPED, Answer, LabelFile
from pretune.labelling.suggestion import Suggestion
from pretune.observer import Observer


@dataclass(frozen=True)
class Card:
    """An image on a screen."""

    image: int
    path: str
    guess: str
    confidence: float
    label: str | None
    """The one that stands, if it is under review."""


@dataclass(frozen=True)
class Reply:
    """What the user says of a card. No label takes the answer back."""

    image: int
    label: str | None
    is_reviewed: bool = False


class Session:
    """Several threads may call it at once."""

    def __init__(
        self,
        title: str,
        encoding: Encoding,
        file: LabelFile,
        classes: Sequence[str],
        guesser_of: Callable[[list[str]], Guesser],
    ) -> None:
        self.title, self.encoding, self.file, self._guesser_of = title, encoding, file, guesser_of
        self._names = [file.name_of(image.location) for image in encoding.images]
        self._numbers = {name: image for image, name in enumerate(self._names)}
        self._classes = [*classes]
        self._picked: dict[int, str] = {}
        """How each image that was shown came to be."""
        self._suspects: tuple[object, list[Card]] = None, []
        """Those that were last found, and among what. Corrections alone do not begin a review anew."""
        self._lock = RLock()
        guesser_of(self.classes())  # which refuses a name that the model cannot read

    def answers(self) -> dict[int, Answer]:
        """Rows for other images than the folder's stay in the file, and have no say."""
        with self._lock:
            return {self._numbers[name]: each for name, each in self.file.answers().items() if name in self._numbers}

    def classes(self) -> list[str]:
        """Return them in an order that stays, so that each keeps its key."""
        with self._lock:
            labels = (answer.label for answer in self.answers().values())
            self._classes = [*dict.fromkeys([*self._classes, *filter(_is_class, labels)])]
            return self._classes

    def is_complete(self) -> bool:
        return len(self.answers()) + len(self.encoding.broken) >= len(self._names)

    def status(self) -> dict[str, object]:
        encoding, answers = self.encoding, self.answers()
        # The last wave is there before the encoding ends, so the page cannot miss it.
        is_encoding, latest = encoding.is_running, encoding.latest
        counts = Counter(answer.label for answer in answers.values())
        return {
            "title": self.title,
            "file": self.file.path.name,
            "classes": [[name, counts[name]] for name in self.classes()],
            "images": len(encoding.images) - len(encoding.broken),
            "answered": len(answers),
            "encoded": encoding.done - len(encoding.broken),
            "ready": len(latest.images) if latest else 0,
            "is_encoding": is_encoding,
            "failure": encoding.failure,
        }

    def screen(self, count: int, *, only_random: bool = False) -> list[Card]:
        """Like guesses stand together, so that a wrong one stands out."""
        if not (encoded := self.encoding.latest):
            return []
        advice, classes = self._advice(encoded)
        questions = advice.questions(count, only_random=only_random)
        self._picked |= {each.image: each.picked for each in questions}
        return [self._card(each, classes) for each in sorted(questions, key=lambda each: each.guess)]

    def suggestions(self, count: int, observer: Observer) -> list[Suggestion]:
        """Encode all the images, and list those that the page would then ask about."""
        self.encoding.run({*self.answers()}, observer)
        assert self.encoding.latest
        advice, classes = self._advice(self.encoding.latest)
        return [
            Suggestion(self.encoding.images[each.image].location, classes[each.guess], each.confidence, each.picked)
            for each in advice.questions(count)
        ]

    def review(self, count: int) -> list[Card]:
        if not (encoded := self.encoding.latest):
            return []
        answers = self.answers()
        among = len(encoded.images), len(answers)
        if self._suspects[0] != among:
            advice, classes = self._advice(encoded)
            self._suspects = among, [self._card(each, classes) for each in advice.suspects()]
        standing = ((card, answers.get(card.image, Answer(SKIPPED))) for card in self._suspects[1])
        return [
            replace(card, label=answer.label)
            for card, answer in standing
            if not answer.is_reviewed and answer.label not in (card.guess, SKIPPED)
        ][:count]

    def accuracy(self) -> Accuracy | None:
        encoded = self.encoding.latest
        return self._advice(encoded)[0].accuracy() if encoded else None

    def reply(self, replies: Iterable[Reply]) -> None:
        with self._lock:
            before, changes = self.answers(), dict[str, Answer | None]()
            for each in replies:
                if not 0 <= each.image < len(self._names):
                    raise InputError(f"There is no image {each.image}. Load the page again.")
                earlier = before.get(each.image)
                picked = (earlier.picked or GIVEN) if earlier else self._picked.get(each.image, CHOSEN)
                answer = None if each.label is None else Answer(self._spelled(each.label), picked, each.is_reviewed)
                changes[self._names[each.image]] = answer
            self.file.write(changes)

    def _spelled(self, typed: str) -> str:
        """Return the class that is meant, which may be a new one."""
        classes = self.classes()
        if not _is_class(typed) or typed in classes:
            return typed
        name = {plain(each): each for each in classes}.get(plain(typed), tidy(typed))
        self.file.check_classes([*classes, name])
        self._guesser_of([name])
        return name

    def _card(self, question: Question, classes: list[str]) -> Card:
        path = self.encoding.images[question.image].name
        return Card(question.image, path, classes[question.guess], question.confidence, None)

    def _advice(self, encoded: Encoded) -> tuple[Advice, list[str]]:
        with self._lock:
            answers, classes = self.answers(), self.classes()
            guesser = self._guesser_of(classes)
        if any(answer.label == NONE_OF_THESE for answer in answers.values()):
            classes, guesser = [*classes, NONE_OF_THESE], replace(guesser, text=_with_nameless(guesser.text))
        return Advice(encoded, guesser, *_by_row(encoded, answers, classes)), classes


def _is_class(label: str) -> bool:
    return label not in (NONE_OF_THESE, SKIPPED)


def _with_nameless(text: Tensor) -> Tensor:
    """The logit of a class without a name is the mean of the others', so only its images speak for it."""
    return torch.cat([text, text.mean(dim=0, keepdim=True)])


def _by_row(encoded: Encoded, answers: Mapping[int, Answer], classes: list[str]) -> tuple[np.ndarray, np.ndarray]:
    places = {name: place for place, name in enumerate(classes)}
    found = [answers.get(image) for image in encoded.images.tolist()]
    labels = [places.get(answer.label, WITHOUT_CLASS) if answer else UNANSWERED for answer in found]
    return np.array(labels), np.array([bool(answer and answer.picked == RANDOM) for answer in found])
