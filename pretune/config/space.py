"""A conditional space of configurations."""

import math
import random
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, field
from itertools import islice
from typing import Any, Self

from pretune.features.needs import OF_IMAGES, VARIED
from pretune.kinds import Value
from pretune.parts.core.parameter import Configuration, Params
from pretune.parts.core.part import variant_of
from pretune.parts.core.registry import BUILT_IN, Registry

# Of a range. On 1e-3 to 1e-1, that is a factor of 1.6.
ALIKE_WITHIN = 0.1


@dataclass(frozen=True)
class Choice:
    """Values of which a trial takes one."""

    values: tuple[Value, ...]

    def draw(self, generator: random.Random) -> Value:
        return generator.choice(self.values)


@dataclass(frozen=True)
class Range:
    """Both ends are included. Whole-number ends make a range of whole numbers."""

    low: float
    high: float
    log: bool = False

    @property
    def is_real(self) -> bool:
        return not isinstance(self.low, int)

    def position(self, value: float) -> float:
        """Return 0 for the lower end and 1 for the upper, on the range's own scale."""
        low, high, at = (math.log(max(each, 1e-300)) if self.log else each for each in (self.low, self.high, value))
        return (at - low) / (high - low)

    def draw(self, generator: random.Random) -> Value:
        low, high = (self.low, self.high) if self.is_real else (self.low, self.high + 1)
        value = math.exp(generator.uniform(math.log(low), math.log(high))) if self.log else generator.uniform(low, high)
        return value if self.is_real else min(max(math.floor(value), self.low), self.high)


Dimension = Choice | Range


@dataclass(frozen=True)
class Space:
    """The parameters that a search fixes and those that it varies. All others follow the method's preset."""

    fixed: dict[str, Value]
    searched: dict[str, Dimension]
    registry: Registry = field(default=BUILT_IN, compare=False)
    """A space that is read back from a folder lacks its plugins, which only a search file may run."""

    @classmethod
    def of_document(cls, document: dict[str, Any], registry: Registry = BUILT_IN) -> Self:
        """Undo `as_document`."""
        searched: dict[str, Dimension] = {
            name: Range(**value) if isinstance(value, dict) else Choice(tuple(value))
            for name, value in document.items()
            if isinstance(value, dict | list)
        }
        return cls({name: value for name, value in document.items() if name not in searched}, searched, registry)

    def sample(self, pick: Callable[[str, Dimension], Value]) -> Params:
        """Return one configuration. `pick` is asked only about parameters that apply to it."""
        return next(self._walk(lambda name, dimension: [pick(name, dimension)]))

    def completed(self, given: Mapping[str, Value], generator: random.Random) -> Params:
        """Return a configuration with the given values, wherever they apply, and random ones for the rest."""
        return self.sample(lambda name, dimension: given[name] if name in given else dimension.draw(generator))

    def configurations(self, generator: random.Random) -> Iterator[Params]:
        """Yield every configuration, lazily. A real range, which has no end, gives one random value each time."""

        def values(name: str, dimension: Dimension) -> Iterable[Value]:
            if isinstance(dimension, Choice):
                return dimension.values
            if isinstance(dimension.low, int):
                return range(dimension.low, int(dimension.high) + 1)
            return [dimension.draw(generator)]

        return self._walk(values)

    @property
    def endless(self) -> list[str]:
        """The parameters that range over real numbers."""
        real = [name for name, each in self.searched.items() if isinstance(each, Range) and each.is_real]
        idle = self.idle() if real else []
        return [name for name in real if name not in idle]

    def count(self, most: int) -> int:
        """Return how many configurations there are, or `most` if that is fewer."""
        return most if self.endless else sum(1 for _ in islice(self.cells(), most))

    def cells(self) -> Iterator[Params]:
        """Yield each configuration of a space without real ranges once."""
        seen = set()
        for params in self.configurations(random.Random(0)):
            if (identity := self.identity(params)) not in seen:
                seen.add(identity)
                yield params

    def corners(self, varied: Iterable[str] = ()) -> Iterator[Params]:
        """Yield enough configurations to meet every branch, and every choice and end of the varied parameters."""
        controlling = {name for parameter in self.registry.parameters.values() for name in parameter.when.reads}
        return self._ends_of(controlling.union(varied))

    def part_by_part(self) -> Iterator[Params]:
        """Yield enough configurations to show each part with every choice and end of its own parameters."""
        parts = self.registry.parts
        groups = (self.with_conditions([*part.parameters, *part.also_reads]) & self.searched.keys() for part in parts)
        listed = {name for part in parts for name, parameter in part.parameters.items() if parameter.listed}
        shown: set[tuple[object, ...]] = set()
        for varied in dict.fromkeys(map(frozenset, groups)):
            for params in self._ends_of(varied, listed):
                variants = {variant_of(part, params) for part in parts}
                if not variants <= shown:
                    shown |= variants
                    yield params

    def holds(self, name: str, value: Value) -> bool:
        """Tell whether a parameter is searched over this value, or fixed at it."""
        dimension = self.searched.get(name)
        if isinstance(dimension, Range):
            return not isinstance(value, str) and dimension.low <= value <= dimension.high
        return value in dimension.values if dimension else name in self.fixed and self.fixed[name] == value

    def contains(self, params: Params) -> bool:
        """Tell whether a configuration, perhaps of an earlier version of the space, is one of this one's."""
        searched = {name: params[name] for name in self.searched if name in params}
        if not all(self.holds(name, value) for name, value in searched.items()):
            return False
        own = self.registry.configure(self.fixed | searched)
        return all(value is None or params.get(name) == value for name, value in own.items())

    def are_alike(self, one: Params, other: Params, within: float = ALIKE_WITHIN) -> bool:
        """Tell whether two configurations differ only by small parts of some ranges."""

        def is_near(name: str) -> bool:
            ours, theirs, dimension = one[name], other[name], self.searched.get(name)
            if isinstance(dimension, Range) and all(isinstance(each, int | float) for each in (ours, theirs)):
                return abs(dimension.position(ours) - dimension.position(theirs)) < within
            return bool(ours == theirs)

        return all(map(is_near, one.keys() & other.keys()))

    @property
    def first_variant(self) -> Params:
        """The first of the backbones and of the augmentations that are listed, if any are."""
        return {name: each.values[0] for name in VARIED if isinstance(each := self.searched.get(name), Choice)}

    def narrowed(self, given: Mapping[str, Value]) -> Self:
        searched = {name: dimension for name, dimension in self.searched.items() if name not in given}
        return type(self)({**self.fixed, **given}, searched, self.registry)

    def idle(self) -> list[str]:
        """Return the given parameters that apply to no configuration."""
        idle = [*self.fixed, *self.searched]
        for params in self.corners():
            idle = [name for name in idle if name not in params]
            if not idle:
                break
        return idle

    def baselines(self) -> list[Params]:
        """Return each trained method's preset, with the fixed values over it."""
        methods = dict.fromkeys(params["method"] for params in self.corners())
        return [self.around({"method": method}) for method in methods if method != "zeroshot"]

    def around(self, given: Mapping[str, Value]) -> Params:
        """Complete some values, which may lie outside it, with its fixed ones and then with their method's preset."""
        return self.registry.configure({**self.first_variant, **self.fixed, **given})

    def identity(self, params: Params) -> Configuration:
        """Return what tells configurations apart. Two presets that were overridden into agreement are one."""
        # What the backbone or the data fills in is the same for all, unless the search decides it.
        filled = {*self.registry.left_to_fill(params), *OF_IMAGES} - {*self.searched, *self.fixed}
        return Configuration.trained_by(params, but=filled)

    def as_document(self) -> dict[str, Any]:
        """Return the `parameters` of a search file that gives this space."""
        searched = {
            name: list(dimension.values) if isinstance(dimension, Choice) else asdict(dimension)
            for name, dimension in self.searched.items()
        }
        given = {**self.fixed, **searched}
        return {name: given[name] for name in [*VARIED, *self.registry.parameters, *given] if name in given}

    def with_conditions(self, names: Iterable[str]) -> set[str]:
        """Return these parameters and all that decide whether they apply."""
        found = set(names)
        for name, parameter in reversed(self.registry.parameters.items()):
            if name in found:
                found.update(parameter.when.reads)
        return found

    def _ends_of(self, varied: Collection[str], listed: Collection[str] = ()) -> Iterator[Params]:
        def values(name: str, dimension: Dimension) -> Iterable[Value]:
            if name in varied and name in listed and isinstance(dimension, Range):
                return range(int(dimension.low), int(dimension.high) + 1)
            ends = dimension.values if isinstance(dimension, Choice) else (dimension.low, dimension.high)
            return ends if name in varied else ends[:1]

        return self._walk(values)

    def _walk(self, values: Callable[[str, Dimension], Iterable[Value]]) -> Iterator[Params]:
        def extend(params: Params, remaining: list[str]) -> Iterator[Params]:
            for done, name in enumerate(remaining, 1):
                if name not in VARIED and not self.registry.parameters[name].when.holds(params):
                    continue
                if name in self.searched:
                    for value in values(name, self.searched[name]):
                        yield from extend({**params, name: value}, remaining[done:])
                    return
                params[name] = self.fixed[name] if name in self.fixed else self.registry.default_for(name, params)
            yield params

        varied = [name for name in VARIED if name in self.searched or name in self.fixed]
        return extend({}, [*varied, *self.registry.parameters])
