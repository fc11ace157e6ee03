"""The parts that one search may use, and what follows from them."""

import importlib
import pkgutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import pretune.parts
from pretune.backbone.tokenizer import Tokenizer
from pretune.data.dataset import PLAIN_TEMPLATE
from pretune.errors import InputError, some
from pretune.features.needs import OF_IMAGES, Variant, without_variant
from pretune.kinds import OneOf, Value
from pretune.parts.core.admission import NONE, admitted, merged_parameters, preset_of
from pretune.parts.core.bytecode import Digests
from pretune.parts.core.class_code import ClassCode
from pretune.parts.core.identities import PASSED, PartCode, digests_of_class, digests_of_plugin
from pretune.parts.core.parameter import FROZEN_PROMPT, PROMPTED, ByBenchmark, Parameter, Params, base_method
from pretune.parts.core.part import Part, Parts
from pretune.parts.core.plugins import Plugin, parts_in, shared_namespace
from pretune.parts.presets import BASED_ON, CROPS, METHOD, PRESETS


def _shipped_parts() -> Iterator[type[Part]]:
    """Import every module under `parts`. One whose name starts with _ is a helper, which may import torch."""
    for found in pkgutil.walk_packages(pretune.parts.__path__, "pretune.parts."):
        if "._" not in found.name and not found.name.startswith(__package__):
            yield from parts_in(importlib.import_module(found.name))


_SHIPPED = sorted(_shipped_parts(), key=lambda part: part.order)


class Registry:
    """pretune's own parts, with those of some plugins and those that a program passed. It never changes."""

    def __init__(self, plugins: Sequence[Plugin] = (), passed: Sequence[type[Part]] = ()) -> None:
        if len({plugin.name for plugin in plugins}) < len(plugins):
            raise InputError("two of these files have the same name, by which a search knows them. Rename one.")
        self.plugins, self.passed = tuple(plugins), tuple(passed)
        self.added: list[type[Part]] = []
        self._code: dict[type[Part], PartCode] = {}
        """Of each added part that a prompt may have to run."""
        self._of_passed: dict[type[Part], ClassCode] = {}
        self._owners: dict[type[Part], str] = {}
        namespace = shared_namespace(plugins)
        origins = {part: plugin for plugin in plugins for part in plugin.parts(namespace)}
        for part in dict.fromkeys([*origins, *passed]):
            self._add(part, origins.get(part))
        # By name, so that a prompt means the same in whatever order its plugins are given.
        by_name = sorted(self.added, key=lambda part: part.key())
        self.parts = sorted([*_SHIPPED, *by_name], key=lambda part: part.order)
        methods = [part for part in self.added if part.family == "method"]
        method = Parameter(METHOD.default, METHOD.help, kind=OneOf([*PRESETS, *(part.name for part in methods)]))
        self.parameters = {"method": method, "based_on": BASED_ON} | merged_parameters([*_SHIPPED, *self.added])
        self._presets = PRESETS | {part.name: preset_of(part, self.parameters) for part in methods}

    @classmethod
    def of_files(
        cls,
        paths: Sequence[Path],
        passed: Sequence[type[Part]] = (),
        copies: Sequence[Plugin] = (),
        *,
        only_copies: bool = False,
    ) -> Self:
        """One of the `copies` stands in for a file that is gone, or with `only_copies` for any.

        A plugin may add to `sys.path` as it runs, so its modules are sought again once it has.
        """
        by_name = {copy.name: copy for copy in copies}

        def read(path: Path) -> Plugin:
            is_copied = path.name in by_name and (only_copies or not path.exists())
            return by_name[path.name] if is_copied else Plugin.read(path)

        registry = cls([*map(read, paths)], passed)
        plugins = tuple(map(read, paths))
        return registry if plugins == registry.plugins else cls(plugins, passed)

    def _add(self, part: type[Part], plugin: Plugin | None) -> None:
        switched = admitted(part, [*_SHIPPED, *self.added])
        self.added.append(switched)
        self._owners[switched] = plugin.name if plugin else PASSED + part.name
        if plugin is None:
            self._of_passed[part] = ClassCode.of(part)
        if Parts([part({})]).for_inference():
            compiled = self._of_passed.get(part) or ClassCode.of(part)
            self._code[switched] = PartCode.of(plugin, compiled.digests)

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker runs the plugins for itself."""
        imported = {
            each for part, code in self._of_passed.items() for each in code.imported | ClassCode.of(part).imported
        }
        return Registry, (self.plugins, self.passed), (imported, [*self._code.values()])

    def __setstate__(self, state: tuple[set[tuple[str, str]], list[PartCode]]) -> None:
        """A worker imports a passed class's modules anew, and must find in them what the driver has had."""
        imported, code = state
        for part, here in self._of_passed.items():
            if changed := sorted({name for name, _ in here.imported - imported}):
                raise InputError(
                    f"the part '{part.name}' finds another version of {some(changed)} in its files than the program "
                    "has in memory. Put any change into the files, and start the program again."
                )
        self._code = dict(zip(self._code, code, strict=True))

    def digests(self, *, as_text: bool = False) -> Digests:
        """Return what shows whether an added part has changed, or any of the user's code that it runs."""
        digests: Digests = {}
        for plugin in self.plugins:
            digests |= digests_of_plugin(plugin, as_text=as_text)
        for part, code in self._of_passed.items():
            digests |= digests_of_class(part, code.digests)
        return digests

    def owners_in(self, params: Params) -> set[str]:
        """Return the plugins and the passed classes that a configuration runs, by their keys in `digests`."""
        return {owner for part, owner in self._owners.items() if part.is_on(params)}

    def code_of(self, parts: Parts) -> dict[str, PartCode]:
        """Return that of the user's own parts among these that inference must run, by their keys."""
        return {part.key(): self._code[type(part)] for part in parts if type(part) in self._code}

    def preset(self, params: Params) -> Params:
        return self._presets.get(params.get("based_on", ""), {}) | self._presets.get(params.get("method", ""), {})

    def declared_default(self, name: str, earlier: Params) -> Any:
        """A preset's function returns `None` where it has no say."""
        preset = self.preset(earlier).get(name)
        given = preset(earlier) if callable(preset) else preset
        return self.parameters[name].default_given(earlier) if given is None else given

    def default_for(self, name: str, earlier: Params) -> Any:
        """Return the value of a parameter that the user left alone, given those declared before it."""
        default = self.declared_default(name, earlier)
        return None if isinstance(default, ByBenchmark) else default

    def left_to_fill(self, params: Params) -> set[str]:
        """Return the parameters whose defaults, under a configuration's method, wait for the backbone or the data."""
        names = (name for name in params if name in self.parameters)
        return {name for name in names if self.default_for(name, params) is None}

    def crops_of(self, params: Params) -> Params:
        """Return the settings for images that a configuration's method was published with."""
        return CROPS.get(base_method(params), {})

    def configure(self, given: Mapping[str, Value]) -> Params:
        """Complete some values with their method's preset, and leave out those that do not apply."""
        params = Variant.of(given).as_params()
        for name, parameter in self.parameters.items():
            if parameter.when.holds(params):
                params[name] = given[name] if name in given else self.default_for(name, params)
        return params

    def fill(self, params: Params, tokenizer: Tokenizer, template: str | None, benchmark: str | None = None) -> Params:
        """Fill in the parameters whose defaults come from the backbone and from the data."""
        filled = self.on_benchmark(params, benchmark)
        for name, parameter in self.parameters.items():
            if parameter.fill and name in filled and filled[name] is None:
                filled[name] = parameter.fill(filled, tokenizer, template)
        return filled

    def on_benchmark(self, params: Params, benchmark: str | None) -> Params:
        """Fill in only those that a preset has for each benchmark."""
        unset = (name for name, value in params.items() if value is None and name in self.parameters)
        defaults = {name: self.declared_default(name, params) for name in unset}
        return params | {name: each.on(benchmark) for name, each in defaults.items() if isinstance(each, ByBenchmark)}

    def knows(self, params: Params) -> bool:
        """Tell whether a configuration can do without any part that is not here."""
        params = without_variant(params)
        if not params.keys() <= self.parameters.keys():
            return False
        kinds = {name: self.parameters[name].kind for name in params}
        return all(params[name] in kind.names for name, kind in kinds.items() if isinstance(kind, OneOf))

    def trains_nothing(self, params: Params) -> bool:
        """Tell whether it has a frozen prompt, and no part with weights beside it."""
        is_frozen = base_method(params) == FROZEN_PROMPT
        return is_frozen and not any(part.is_on(params) and part.build is not Part.build for part in self.parts)

    def can_share(self, params: Params) -> bool:
        """Tell whether a step only sends one context through the text tower, so that others' can go with it."""
        parts = self.parts_of(params | {"template": PLAIN_TEMPLATE})  # which several data sets may leave open
        in_towers = parts.replacements.are_in_a_pass or parts.having(Part.fuse, Part.gradients)
        # A user's hook may draw random numbers, or differentiate, where a shared pass does not expect it.
        is_apart = any(type(part) in self.added or part.needs().enters_towers for part in parts)
        return PROMPTED.holds(params) and not (in_towers or is_apart)

    def parts_of(self, params: Params) -> Parts:
        return Parts(part(params) for part in self.parts if part.is_on(params))


BUILT_IN = Registry()


def without_idle_switches(params: Params) -> Params:
    """Return a configuration without the switches of the user's parts that are off, which make no difference to it."""
    return {name: value for name, value in params.items() if not (is_own(name) and value in (False, NONE))}


def is_own(parameter: str) -> bool:
    """Tell whether it is one of the user's parts'."""
    return parameter not in BUILT_IN.parameters and parameter not in OF_IMAGES
