"""How a part declares a parameter. Validation, sampling, `--help` and the reference page all read this.

Modules that declare parameters import no torch, so that checking a search file stays instant.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pretune.kinds import Kind, Value

Params = dict[str, Any]
"""One configuration: a value for every parameter that applies, and for no other."""


@dataclass(frozen=True)
class Condition:
    text: str
    reads: tuple[str, ...]
    """The parameters that `holds` looks at. They must be declared earlier."""
    holds: Callable[[Params], bool]


def when(name: str, *values: Value) -> Condition:
    return Condition(f"{name}: {' or '.join(map(str, values))}", (name,), lambda params: params.get(name) in values)


ALWAYS = Condition("", (), lambda params: True)
TRAINED = Condition("a method other than zeroshot", ("method",), lambda params: params["method"] != "zeroshot")


@dataclass(frozen=True)
class Parameter:
    name: str
    kind: Kind
    help: str
    default: Value | Callable[[Params], Value] | None
    """For methods whose preset is silent. `None` is filled in later, from the backbone or the data."""
    needs: Condition = TRAINED


@dataclass(frozen=True)
class Widths:
    """What parts size themselves by."""

    text: int
    features: int
    vision: int
    """Zero where the image tower is not at hand, or is no Vision Transformer."""


def same_configuration(one: Params, other: Params) -> bool:
    """Tell whether two runs of one search have the same configuration, whichever releases ran them.

    Two that differ do so in a parameter that both have, if only in the one that makes another apply. A parameter that
    just one has is therefore unknown to the other's release, and stands at the default that means what that did.
    """
    return all(one[name] == other[name] for name in one.keys() & other.keys())
