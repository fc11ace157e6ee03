"""A context that is shorter than its starting phrase leaves the rest of that phrase as frozen text.

For example, MaPLe's two vectors give `[v1][v2] of a name.`. The import reads that text from `token_suffix`, and records
`init` with an `X` for each vector, as in `X X of a`. An `init` that you give is refused if it would leave other text.
Frozen text with a `class_position` other than `end` is refused too.

All the training classes may begin with the same words. Unless those are the rest of `a photo of a`, they could be
either frozen text or part of the names. The import then asks for the training classes or for `init`.
"""

from collections.abc import Mapping, Sequence
from itertools import takewhile

import torch
from torch import Tensor

from pretune.backbone.loading import Backbone
from pretune.backbone.tokenizer import Ids, Tokenizer
from pretune.data.classes import words
from pretune.errors import InputError
from pretune.importing.layouts import Layout
from pretune.parts.context import PHRASE, RANDOM

# Half precision moves a vector by up to 0.05% of its length, and by more where its numbers are subnormal.
_RELATIVE_ERROR, _ABSOLUTE_ERROR = 0.005, 1e-5
_AT_ONCE = 256


def read_endings(tensors: Mapping[str, Tensor], layout: Layout, backbone: Backbone) -> list[Ids]:
    """Return each class's frozen words, name and full stop, from the embeddings that the checkpoint keeps of them.

    Only the backbone that made those embeddings has them in its table, so reading them also checks the backbone.
    """
    text, frame, length = backbone.text, backbone.text.tokenizer, layout.params["context_length"]
    starts, endings = tensors[layout.start_key].float(), tensors[layout.ending_key].float()

    def wrong_backbone(cause: str) -> InputError:
        return InputError(
            f"This checkpoint was not trained on {backbone.identity.name}: {cause}. "
            "Name the model that it was trained on with --backbone, such as ViT-B-32:openai or RN50:openai."
        )

    after = frame.positions - len(frame.start) - length
    for key, shape in ((layout.start_key, (len(frame.start), text.width)), (layout.ending_key, (after, text.width))):
        if tensors[key].shape[1:] != shape or not tensors[key].numel():
            raise wrong_backbone(
                f"{key} has shape {[*tensors[key].shape]}, and a context of {length} would leave "
                f"[classes, {shape[0]}, {shape[1]}]"
            )
    if not _same(starts, text.embed(frame.start)):
        raise wrong_backbone(f"{layout.start_key} is not that model's start token")

    # Nearly all rows are padding, so there are few distinct ones to look up.
    distinct, places = endings.flatten(0, 1).unique(dim=0, return_inverse=True)
    table = text.weights["tokens"]
    nearest = torch.cat([torch.cdist(part, table).argmin(dim=1) for part in distinct.split(_AT_ONCE)])
    if not _same(distinct, table[nearest]):
        raise wrong_backbone(f"{layout.ending_key} holds vectors that are none of that model's tokens")

    rows = nearest[places].view(len(endings), -1).tolist()
    sentences = [tuple(row[: row.index(frame.end)]) if frame.end in row else () for row in rows]
    # A name's own last mark may merge with the stop into one token, as in "(small)."
    if not all(sentence and frame.spell(sentence[-1]).endswith(".") for sentence in sentences):
        raise InputError(
            f"The sentences in {layout.ending_key} do not end in a full stop, as pretune's do. "
            "Give a checkpoint of the method's published code."
        )
    return sentences


def _same(stored: Tensor, embeddings: Tensor) -> bool:
    allowed = _RELATIVE_ERROR * embeddings.norm(dim=-1) + _ABSOLUTE_ERROR
    return bool(((stored - embeddings).norm(dim=-1) <= allowed).all())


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
