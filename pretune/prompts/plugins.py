"""A researcher's own encoders, from Python files that the search file names."""

import hashlib
import re
import sys
import traceback
from collections.abc import Callable, Collection, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, Self

from pretune.errors import InputError, cause_of
from pretune.kinds import Flag, Integer, Kind, OneOf, Real, Text, Value
from pretune.prompts.encoders import ENCODERS, Encoder
from pretune.prompts.methods import PARAMETERS
from pretune.prompts.parameter import Parameter, Params, when

_BUILT_IN_ENCODERS, _BUILT_IN_PARAMETERS = frozenset(ENCODERS), frozenset(PARAMETERS)
_SHARED = ("layers", "dropout")
_LARGEST = 2**31

_reserved: ContextVar[Collection[str]] = ContextVar("reserved")
"""While a plugin runs: the names that its parameters may not have."""


@dataclass(frozen=True)
class Plugin:
    """It holds the file's content, so it can travel to a worker that has no such file."""

    name: str
    source: bytes

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            return cls(path.name, path.read_bytes())
        except OSError as error:
            raise InputError(f"{path} cannot be read: {error.strerror}. Give a Python file's path.") from error

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.source.replace(b"\r\n", b"\n")).hexdigest()[:16]


def activate(plugins: Sequence[Plugin], reserved: Collection[str] = ()) -> None:
    """Run these plugins, and forget all earlier ones."""
    for name in ENCODERS.keys() - _BUILT_IN_ENCODERS:
        del ENCODERS[name]
    for name in PARAMETERS.keys() - _BUILT_IN_PARAMETERS:
        del PARAMETERS[name]
    if len({plugin.name for plugin in plugins}) < len(plugins):
        raise InputError("two of these files have the same name, by which a search knows them. Rename one.")
    token = _reserved.set(reserved)
    try:
        for plugin in plugins:
            _run(plugin)
    finally:
        _reserved.reset(token)


def register_encoder(
    name: str, build: Callable[..., Any], parameters: Mapping[str, Value | Sequence[str]] | None = None
) -> None:
    """Add an encoder. Call this in a file that a search file lists under `plugins`.

    `build(width, **parameters)` returns a `torch.nn.Module` from [tokens, width] to the same shape. Each parameter's
    default sets its type; a list of words is a choice, whose first word is the default.
    """
    if (reserved := _reserved.get(None)) is None:
        return  # the file is being imported for another purpose, such as its own tests
    defaults = dict(parameters or {})
    own = [key for key in defaults if key not in _SHARED]
    for word, taken in [(name, {"none", *ENCODERS}), *((key, {*PARAMETERS, *reserved}) for key in own)]:
        if word in taken or not re.fullmatch(r"[a-z][a-z0-9_]*", word):
            raise InputError(f"the name '{word}' is taken, or is not lower-case letters, digits and _. Use another")
    for key in own:
        kind, default = _declared(key, defaults[key])
        PARAMETERS[key] = Parameter(key, kind, f"Of the encoder {name}.", default, when("encoder", name))
    ENCODERS[name] = Encoder(
        lambda width, params: build(width, **{key: params[key] for key in defaults}),
        {key: PARAMETERS[key].kind.parse(str(defaults[key])) for key in _SHARED if key in defaults},
    )


def plugin_parameters() -> list[str]:
    return [name for name in PARAMETERS if name not in _BUILT_IN_PARAMETERS]


def check_plugin_encoders(configurations: Sequence[Params], width: int) -> None:
    """Try the plugins' encoders, so that a slip in one stops the search before it starts."""
    deciding = ("encoder", *_SHARED, *plugin_parameters())
    for params in {tuple(map(each.get, deciding)): each for each in configurations}.values():
        if params.get("encoder") in ENCODERS.keys() - _BUILT_IN_ENCODERS:
            _try_encoder(params["encoder"], params, width)


def _try_encoder(name: str, params: Params, width: int) -> None:
    import torch

    remedy = "Its build must return a torch.nn.Module that maps [tokens, width] to a tensor of the same shape."
    try:
        with torch.random.fork_rng(devices=[]):
            shape = list(ENCODERS[name].build(width, params).eval()(torch.randn(3, width)).shape)
    except Exception as error:
        raise InputError(f"The encoder '{name}' raised {type(error).__name__}: {cause_of(error)}. {remedy}") from error
    if shape != [3, width]:
        raise InputError(f"The encoder '{name}' turned {[3, width]} into {shape}. {remedy}")


def _declared(key: str, default: object) -> tuple[Kind, Value]:
    match default:
        case bool():
            return Flag(), default
        case int():
            return Integer(-_LARGEST, _LARGEST), default
        case float():
            return Real(-_LARGEST), default
        case str():
            return Text("text"), default
        case [str(first), *_] if all(isinstance(word, str) and word == word.lower() for word in default):
            return OneOf(tuple(map(str, default))), first
    raise InputError(f"the default of '{key}' must be a flag, a number, text, or a list of lower-case words")


def _run(plugin: Plugin) -> None:
    module, before = ModuleType(f"pretune_plugin_{plugin.digest}"), len(ENCODERS)
    sys.modules[module.__name__] = module  # dataclasses and pickle look there
    try:
        exec(compile(plugin.source, plugin.name, "exec"), vars(module))
    except Exception as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == plugin.name]
        cause = cause_of(error) if isinstance(error, InputError) else f"{type(error).__name__}: {cause_of(error)}"
        raise InputError(f"{plugin.name}{f', line {lines[-1]}' if lines else ''}: {cause}.") from error
    if len(ENCODERS) == before:
        raise InputError(f"{plugin.name} registers no encoder. Call pretune.register_encoder in it.")
