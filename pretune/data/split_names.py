"""What people call the splits."""

import re

from pretune.data.dataset import SPLITS

SPLIT_NAMES = {
    word + ending: split
    for split, words in zip(SPLITS, ("train training", "val valid validation", "test testing"), strict=True)
    for word in words.split()
    for ending in ("", "_set", " set", "_data", "_images")
}
"""In lower case."""

UNLABELLED = "unlabelled"
_WORDS = SPLIT_NAMES | dict.fromkeys(("pred", "predict", "prediction", "unlabeled", UNLABELLED), UNLABELLED)
_WORDS |= {"dev": "val", "eval": "test"}  # as Hugging Face reads them


def name_words(name: str) -> list[str]:
    """Take `seg_train`, `TrainSet` or `train2017` apart."""
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+|[^\W\d_]+", name)]


def split_in(name: str) -> tuple[str | None, list[str]]:
    """Return the one split that a name hints at, and its other words. `freight_train` hints at one too."""
    words = name_words(re.sub(r"(?i)(train|training|val|valid|validation|test)(set|data|images)", r"\1_\2", name))
    splits = {_WORDS[word] for word in words if word in _WORDS}
    return splits.pop() if len(splits) == 1 else None, [word for word in words if word not in _WORDS]
