"""The context is a row of learned vectors that stand in a sentence in place of words, as in CoOp (Zhou et al., 2022).

A class's sentence is the context, then the class name with underscores as spaces, and then a full stop. `name_words`
puts other frozen words around the name. With `class_position: middle`, the name comes after half of the context,
rounded down, and with `front` it comes before the context. A sentence that is too long for the backbone is an error,
and is never cut.

`context_length` counts tokens, where the published code counts words. So `a photo of a` has a length of 4 for CLIP and
of 6 for SigLIP. A context that is shorter than its `init` phrase learns the phrase's first tokens, and keeps the rest
as frozen text. A longer one is padded in front with `X`, as in PRE, or with zeros, as in ProGrad. The published code
for deep prompts starts it at random.

With `init: random`, the vectors are drawn from a normal distribution. Its standard deviation is the published 0.02, or
that of the backbone's token embeddings if that is larger, as SigLIP's is.

The context passes through any encoder first, and then through any fusion.
"""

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
from pretune.parts.core.part import SentencePart

PHRASE = "a photo of a"
RANDOM = "random"
PUBLISHED_RANDOM_STD = 0.02


def _length_of_phrase(params: Params, tokenizer: Tokenizer, template: str | None) -> int:
    return len(_phrase(params["init"], tokenizer) or tokenizer.encode(PHRASE))


class Context(SentencePart):
    """Vectors that stand in each class's sentence in place of words."""

    name = "context"
    order = 10
    requires = PROMPTED

    context_length = Parameter(
        None,
        f"The number of learned tokens. By default it is the length of the init phrase, or of `{PHRASE}` for a "
        "random start.",
        kind=Integer(1, 256),
        fill=_length_of_phrase,
    )
    init = Parameter(
        PHRASE,
        "The words that the learned context starts from.",
        kind=Text(f"a phrase without {{}}, or {RANDOM}", lambda phrase: bool(phrase) and "{}" not in phrase),
    )
    class_position = Parameter(["end", "middle", "front"], "Where the class name stands in the sentence.")
    name_words = Parameter(
        "{}.",
        "The frozen words that follow the context, with {} for the class name.",
        when={"class_position": "end"},
        kind=Text("words with {} once, for the class name", lambda text: text.count("{}") == 1),
    )
    context_padding = Parameter(["x", "zeros"], "What a context that is longer than its init phrase begins with.")

    def sentences(self, classes: Sequence[str], tokenizer: Tokenizer) -> list[Ids]:
        """What a short context leaves of its phrase stays as frozen text."""
        self.starting_tokens(tokenizer)  # a worker's tokenizer knows only the texts that this one has seen
        length = self.context_length
        context = (*map(slot, range(length)), *_phrase(self.init, tokenizer)[length:])
        if self.class_position == "end":
            endings = (self.name_words.replace("{}", words(name)) for name in classes)
            sentences = [context + tokenizer.encode_continuation(f" {ending}") for ending in endings]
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
        if not tokens:
            return nn.Parameter(random_vectors(towers, self.context_length))
        vectors = towers.text.embed(tokens)
        if self.context_padding == "zeros":
            vectors[: -len(_phrase(self.init, towers.text.tokenizer))] = 0
        return nn.Parameter(vectors)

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
