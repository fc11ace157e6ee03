"""The learned context of CoOp (Zhou et al., 2022): its length, its start, and where the class name stands."""

from collections.abc import Sequence
from dataclasses import replace

from pretune.backbone.tokenizer import Ids, Tokenizer, slot
from pretune.data.classes import words
from pretune.errors import InputError
from pretune.features.sentences import fitting
from pretune.kinds import Integer, Text
from pretune.parts.core.arguments import Towers, Vectors
from pretune.parts.core.lazy import Tensor, nn, torch
from pretune.parts.core.parameter import PROMPTED, Parameter, Params
from pretune.parts.core.part import Part

PHRASE = "a photo of a"
RANDOM = "random"
PUBLISHED_RANDOM_STD = 0.02


def _length_of_phrase(params: Params, tokenizer: Tokenizer, template: str | None) -> int:
    return len(_phrase(params["init"], tokenizer) or tokenizer.encode(PHRASE))


class Context(Part):
    """Vectors that stand in each class's sentence in place of words."""

    name = "context"
    order = 10
    requires = PROMPTED

    context_length = Parameter(
        None,
        f"Learned tokens. Unset, it is the length of the phrase (of `{PHRASE}` for a random start).",
        kind=Integer(1, 256),
        fill=_length_of_phrase,
    )
    init = Parameter(
        PHRASE,
        "What the context starts from.",
        kind=Text(f"a phrase without {{}}, or {RANDOM}", lambda phrase: bool(phrase) and "{}" not in phrase),
    )
    class_position = Parameter(["end", "middle", "front"], "Where the class name stands.")

    def sentences(self, classes: Sequence[str], tokenizer: Tokenizer) -> list[Ids]:
        """What a short context leaves of its phrase stays as frozen text."""
        self.starting_tokens(tokenizer)  # a worker's tokenizer knows only the texts that this one has seen
        length = self.context_length
        context = (*map(slot, range(length)), *_phrase(self.init, tokenizer)[length:])
        if self.class_position == "end":
            sentences = [context + tokenizer.encode_continuation(f" {words(name)}.") for name in classes]
        else:
            place = length // 2 if self.class_position == "middle" else 0
            before, after = context[:place], context[place:] + tokenizer.encode_continuation(".")
            sentences = [before + tokenizer.encode_continuation(f" {words(name)}") + after for name in classes]
        return fitting(sentences, classes, tokenizer, f"a context of {len(context)} tokens", "context_length and init")

    def starting_tokens(self, tokenizer: Tokenizer) -> Ids:
        """Return none for a random start. As in PRE, a context longer than its phrase is padded in front with `X`."""
        phrase, length = _phrase(self.init, tokenizer), self.context_length
        padding = tokenizer.encode_continuation(" X") * length
        return (padding + phrase[:length])[-length:] if phrase else ()

    def build(self, towers: Towers, classes: list[str]) -> Tensor:
        tokens = self.starting_tokens(towers.text.tokenizer)
        return nn.Parameter(towers.text.embed(tokens) if tokens else random_vectors(towers, self.context_length))

    def vectors(self, vectors: Vectors) -> Vectors:
        return replace(vectors, context=self.weights)


def random_vectors(towers: Towers, *shape: int) -> Tensor:
    # The published spread suits CLIP's embeddings. SigLIP's are nine times as large, and would drown it.
    spread = max(PUBLISHED_RANDOM_STD, towers.text.weights["tokens"].std().item())
    return spread * torch.randn(*shape, towers.text_width)


def _phrase(init: str, tokenizer: Tokenizer) -> Ids:
    if init.lower() == RANDOM:
        return ()
    phrase = tokenizer.encode(words(init))
    if not phrase:
        raise InputError(f"init: this backbone's tokenizer leaves nothing of '{init}'. Give words, or {RANDOM}.")
    return phrase
