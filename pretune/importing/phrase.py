"""A context that is shorter than its starting phrase leaves the rest of that phrase as frozen text.

For example, MaPLe's two vectors give `[v1][v2] of a name.`. The import reads that text from `token_suffix`, and records
`init` with an `X` for each vector, as in `X X of a`. An `init` that you give is refused if it would leave other text.
Frozen text with a `class_position` other than `end` is refused too.

All the training classes may begin with the same words. Unless those are the rest of `a photo of a`, they could be
either frozen text or part of the names. The import then asks for the training classes or for `init`.
"""

from collections.abc import Sequence
from itertools import takewhile

from pretune.backbone.tokenizer import Ids, Tokenizer
from pretune.data.classes import words
from pretune.errors import InputError
from pretune.parts.context import PHRASE, RANDOM


def frozen_words(init: str, length: int, tokenizer: Tokenizer) -> Ids:
    """Return what a context of this length leaves of its phrase."""
    return () if init.lower() == RANDOM else tokenizer.encode(words(init))[length:]


def name_ending(name: str, tokenizer: Tokenizer) -> Ids:
    return tokenizer.encode_continuation(f" {words(name)}.")


def spelled(tokens: Ids, tokenizer: Tokenizer) -> str:
    assert tokenizer.library_decode
    return tokenizer.library_decode(list(tokens)).strip()


def settle_init(given: str | None, length: int, endings: list[Ids], names: Sequence[str], tokenizer: Tokenizer) -> str:
    """Return an `init` that leaves the checkpoint's own frozen words.

    What the context started from is not known. So unless the user says, an `X` stands for each of its vectors.
    """
    readings = _readings(length, endings, names, tokenizer)
    inits = [f"{'X ' * length}{spelled(reading, tokenizer)}".strip() for reading in readings]
    if given is not None:
        if (left := frozen_words(given, length, tokenizer)) not in readings:
            raise InputError(
                f"init: '{given}' leaves {_described(left, tokenizer)} after a context of {length}, but the checkpoint "
                f"has {_described(readings[-1], tokenizer)} there. Correct it, or leave it out."
            )
        return given
    if len(readings) > 1:
        raise InputError(
            f"Every class in the checkpoint begins with {_described(readings[-1], tokenizer)}, which may be frozen "
            "text or part of the names. Give the training classes with --data or --classes, or the phrase that the "
            f"context started from: --set init='{inits[-1]}' if it is frozen text, and --set init={RANDOM} if not."
        )
    if frozen_words(inits[0], length, tokenizer) != readings[0]:
        raise InputError(
            f"The frozen text {_described(readings[0], tokenizer)} begins inside a word, or cannot be spelled. "
            "Give the whole phrase that the context started from with --set init=PHRASE."
        )
    return inits[0]


def _readings(length: int, endings: list[Ids], names: Sequence[str], tokenizer: Tokenizer) -> list[Ids]:
    """Return what the frozen words may be, the shortest first."""
    columns = zip(*(ending[:-2] for ending in endings), strict=False)  # a name and its stop are two tokens at least
    shared = tuple(column[0] for column in takewhile(lambda column: len(set(column)) == 1, columns))
    possible = [shared[:count] for count in range(len(shared) + 1)]
    known = {name_ending(name, tokenizer) for name in names}
    if named := [each for each in possible if all(ending[len(each) :] in known for ending in endings)]:
        return named[:1]
    return [shared] if shared == frozen_words(PHRASE, length, tokenizer) else possible


def _described(tokens: Ids, tokenizer: Tokenizer) -> str:
    return f"'{spelled(tokens, tokenizer)}'" if tokens else "no words"
