"""How a part declares a parameter. Validation, sampling, `--help` and the reference page all read this."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from pretune.backbone.tokenizer import Tokenizer
from pretune.errors import InputError
from pretune.kinds import Flag, Integer, Kind, OneOf, Real, Text, Value, spell

Params = dict[str, Any]
"""One configuration: a value for every parameter that applies, and for no other."""

_LARGEST = 2**31


@dataclass(frozen=True)
class Condition:
    """When a parameter applies."""

    text: str
    reads: tuple[str, ...]
    """The parameters that `holds` looks at. They must be declared earlier."""
    holds: Callable[[Params], bool]


@dataclass(frozen=True)
class ByBenchmark:
    """A preset's value where its authors chose one for each benchmark. It stays open until the data is known."""

    usual: Value | None
    """On any other data. `None` leaves it to the parameter's `fill`."""
    own: Mapping[str, Value]

    def on(self, benchmark: str | None) -> Value | None:
        return self.own.get(benchmark or "", self.usual)

    def __str__(self) -> str:
        own = ", ".join(f"{spell(value)} on {name}" for name, value in self.own.items())
        return f"{own}, and otherwise {'the default' if self.usual is None else spell(self.usual)}"


def base_method(params: Params) -> str:
    """Return the method, or if it is the user's own, the one of pretune's that it builds on."""
    method: str = params.get("based_on") or params["method"]
    return method


def _unless(text: str, methods: Collection[str]) -> Condition:
    return Condition(text, METHOD_KEYS, lambda params: base_method(params) not in methods)


METHOD_KEYS = ("method", "based_on")
ALWAYS = Condition("", (), lambda params: True)
_UNTRAINED = ("zeroshot", "gda", "tip_adapter", "clap", "frozen")
VIDEO_HEADS = ("actionclip", "xclip")
FROZEN_PROMPT = "frozen_prompt"
_UNPROMPTED = (*_UNTRAINED, *VIDEO_HEADS, FROZEN_PROMPT, "lora", "2sfs", "mmrl", "mmrlpp", "skip_tuning")
WITH_SHOTS = Condition("a method other than zeroshot", ("method",), lambda params: params["method"] != "zeroshot")
TRAINED = _unless("a method with epochs", _UNTRAINED)
PROMPTED = _unless("a method with a context", _UNPROMPTED)
UNPROMPTED = Condition("a method without a context", METHOD_KEYS, lambda params: not PROMPTED.holds(params))
PROMPTED_OR_TUNED = Condition(
    "a method with a context, or a tuning",
    (*METHOD_KEYS, "tuning"),
    lambda params: PROMPTED.holds(params) or params.get("tuning", "none") != "none",
)

AUTO = "auto"


class Parameter:
    """A value that a search can vary. Declare it in a part's class, and read it from `self`.

    Without a `kind`, the default sets the type: a flag, a whole number, a real number or text. A list of words is a
    choice, whose first word is the default. `when` names the values that earlier parameters must have for it to apply.
    A default of `None` is left to `fill`, which gets the other values, the tokenizer and the data's template.

    One that only `scores` reads needs no training, and may be `auto`. Each trial then `tries` some values on validation
    images: on those of the trained classes, or of the others if it is `for_unseen`. Without any, the first holds.

    If `needs` differs for every whole number in a range, and not only at its ends, the parameter is `listed`.
    """

    def __init__(
        self,
        default: Value | Sequence[str] | Callable[[Params], Value] | None,
        help: str = "",
        *,
        when: Mapping[str, Value] | Condition = ALWAYS,
        kind: Kind | None = None,
        fill: Callable[[Params, Tokenizer, str | None], Value | None] | None = None,
        tries: Sequence[float] = (),
        for_unseen: bool = False,
        listed: bool = False,
    ) -> None:
        self.kind = kind or (Real(-_LARGEST, or_word=AUTO) if tries else _kind_of(default))
        self.tries, self.for_unseen, self.listed = tuple(tries), for_unseen, listed
        self.default: Any = default[0] if isinstance(default, list | tuple) else default
        self.help = help
        self.when = when if isinstance(when, Condition) else _equal_to(when)
        self.fill = fill

    def default_given(self, earlier: Params) -> Any:
        return self.default(earlier) if callable(self.default) else self.default

    def __set_name__(self, part: type, name: str) -> None:
        self._name = name

    def __get__(self, part: Any, owner: type) -> Any:
        """Return a part's value, or `None` where the parameter does not apply."""
        if part is None:
            return self
        value = part.params.get(self._name)
        return part.chosen[self._name] if self.tries and value == AUTO else value


class Configuration(frozenset[tuple[str, Any]]):
    """Some complete `Params`, as a value that can be a key."""

    @classmethod
    def of(cls, params: Params, *, but: Collection[str] = ()) -> Self:
        return cls((name, value) for name, value in params.items() if name not in but)

    @classmethod
    def trained_by(cls, params: Params, *, but: Collection[str] = ()) -> Self:
        """Two presets that were overridden into agreement are one. But a user's method may have hooks of its own."""
        return cls.of(params, but=but if "based_on" in params else {"method", *but})


def _equal_to(values: Mapping[str, Value]) -> Condition:
    text = " and ".join(f"{name}: {spell(value)}" for name, value in values.items())
    return Condition(text, tuple(values), lambda params: values.items() <= params.items())


def _kind_of(default: object) -> Kind:
    match default:
        case bool():
            return Flag()
        case int():
            return Integer(-_LARGEST, _LARGEST)
        case float():
            return Real(-_LARGEST)
        case str():
            return Text("text")
        case [_, *_] if all(isinstance(word, str) and word == word.lower() for word in default):
            return OneOf(tuple(map(str, default)))
    raise InputError(f"a default must be a flag, a number, text, or a list of lower-case words, and not {default!r}")
