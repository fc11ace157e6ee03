"""A learned context as the words nearest to it, by Euclidean distance in the embeddings, as CoOp and PRE report it."""

from dataclasses import dataclass

from torch import Tensor

from pretune.backbone.text_tower import TextTower


@dataclass(frozen=True)
class Word:
    """A token of the vocabulary, and how far it lies from a context vector."""

    word: str
    """The token, as text."""
    distance: float
    """The Euclidean distance from its embedding to the vector."""


def nearest_words(context: Tensor, tower: TextTower, count: int) -> list[list[Word]]:
    """Return so many words for each context vector, the nearest first."""
    embeddings, rows = tower.weights["tokens"], []
    for vector in context:
        distances, tokens = (embeddings - vector).norm(dim=1).topk(min(count, len(embeddings)), largest=False)
        spellings = map(tower.tokenizer.spell, tokens.tolist())
        rows.append([Word(word, round(far, 4)) for word, far in zip(spellings, distances.tolist(), strict=True)])
    return rows
