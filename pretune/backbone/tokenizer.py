"""One view of every library's tokenizer: text to bare ids, and the frame that the model expects around them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

Ids = tuple[int, ...]


def slot(index: int) -> int:
    """Return the id that stands for a context vector in a sentence. No token has a negative id."""
    return -1 - index


@dataclass(frozen=True)
class Tokenizer:
    """Turns text into bare ids, and knows the tokens that the model expects around them."""

    start: Ids
    """What precedes the text: one token for CLIP, none for SigLIP."""
    end: int
    pad: int
    positions: int
    library_encode: Callable[[str], Sequence[int]] | None
    library_decode: Callable[[list[int]], str] | None = None
    unknown: int | None = None
    """What stands for text that the vocabulary cannot spell."""
    clean: Callable[[str], str] = str
    """What the model's makers do to a text, and the library's tokenizer leaves undone."""
    cleans: bool = True
    """Whether that is done."""
    encoded: dict[str, Ids] = field(default_factory=dict)

    @classmethod
    def wrap(
        cls,
        encode: Callable[[str], Sequence[int]],
        encode_framed: Callable[[str], list[int]],
        decode: Callable[[list[int]], str],
        unknown: int | None,
        clean: Callable[[str], str] = str,
    ) -> Self:
        """Learn the frame from what the library really feeds its model, since configurations misstate it."""
        bare, framed = list(encode("a")), encode_framed("a")
        first = framed.index(bare[0])
        start, end, pad = tuple(framed[:first]), framed[first + len(bare)], framed[-1]
        return cls(start, end, pad, len(framed), encode, decode, unknown, clean)

    @property
    def capacity(self) -> int:
        """The most tokens that fit inside the frame."""
        return self.positions - len(self.start) - 1

    def encode(self, text: str) -> Ids:
        """Return the ids of a text, never cut short, without the frame."""
        if self.library_encode and text not in self.encoded:
            self.encoded[text] = tuple(self.library_encode(self.clean(text) if self.cleans else text))
        return self.encoded[text]

    def encode_continuation(self, text: str) -> Ids:
        """Return the ids of a text that follows a word. Some vocabularies spell a sentence's first word otherwise."""
        return self.encode(f"a{text}")[len(self.encode("a")) :]

    def spell(self, token: int) -> str:
        assert self.library_decode
        return self.library_decode([token]).strip()

    def as_typed(self) -> Self:
        """Return one that does not clean."""
        return replace(self, cleans=False, encoded={}) if self.cleans else self

    def portable(self) -> Self:
        """Return a copy that knows only the texts encoded so far, and so needs neither the library nor its files."""
        return replace(self, library_encode=None, library_decode=None, clean=str, encoded=dict(self.encoded))
