"""The verbs, for Python programs. They print nothing, and raise `InputError` on bad input.

Those that run a model take `parts`: subclasses of `Part` that the program adds to pretune's own, as a plugin would.
"""

import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from pretune.config.definition import Definition
from pretune.config.request import load_definition
from pretune.errors import InputError
from pretune.labelling.suggestion import SCREEN, Suggestion, checked_count, labelling_definition
from pretune.observer import Observer
from pretune.parts.core.part import Part
from pretune.process import share_cores
from pretune.tracking.store import named_uri

if TYPE_CHECKING:
    from pretune.inference.loaded import LoadedPrompt
    from pretune.report.loaded import LoadedSearch
    from pretune.search.views import RunResult, SearchResult


def run_search(
    space: str | Path | None = None,
    *,
    overrides: Mapping[str, object] | None = None,
    out: str | Path | None = None,
    tracking_uri: str | None = None,
    address: str | None = None,
    parts: Sequence[type[Part]] = (),
) -> "SearchResult":
    """Run, resume or extend a search, as `pretune search` does. `overrides` takes the keys of `--set`.

    Without a `space`, it goes on with the definition that `out` holds.
    """
    from pretune.search.resolving import resolve

    definition, folder = resolve(space, overrides or {}, Path(out) if out else None, parts=parts)
    _warn_of(definition)
    share_cores()
    from pretune.search.driver import search

    return search(definition, folder, tracking_uri, Observer(), address)


def run_training(
    config: str | Path | None = None,
    *,
    overrides: Mapping[str, object] | None = None,
    out: str | Path | None = None,
    tracking_uri: str | None = None,
    parts: Sequence[type[Part]] = (),
) -> "RunResult":
    """Train one configuration, as `pretune train` does. `overrides` takes the keys of `--set`."""
    definition = load_definition(config, overrides or {}, searching=False, parts=parts)
    _warn_of(definition)
    share_cores()
    from pretune.search.driver import train

    return train(definition, Path(out) if out else None, named_uri(tracking_uri), Observer())


def load_prompt(
    prompt: str | Path,
    *,
    backbone: str | None = None,
    parts: Sequence[type[Part]] = (),
    descriptions: str | Path | None = None,
    device: str = "auto",
) -> "LoadedPrompt":
    """Load a prompt and its backbone. Give a prompt file, a run's folder, or a search's folder for its best prompt."""
    share_cores()
    from pretune.inference.loaded import LoadedPrompt

    return LoadedPrompt(prompt, backbone, parts, descriptions, device)


def load_search(folder: str | Path) -> "LoadedSearch":
    """Read a search's folder as it now stands, finished or not. That needs neither its data nor its model."""
    from pretune.report.loaded import LoadedSearch

    return LoadedSearch(folder)


def images_to_label(
    folder: str | Path,
    classes: Sequence[str] | None = None,
    *,
    count: int = SCREEN,
    labels: str | Path | None = None,
    overrides: Mapping[str, object] | None = None,
) -> list[Suggestion]:
    """List the images that are most worth labelling next, as `pretune label --next` does.

    `labels` is the CSV file of the labels so far, which by default is `FOLDER-labels.csv`. `overrides` takes the keys
    of that command's `--set`.
    """
    if isinstance(classes, str):
        raise InputError(f"classes is the one text '{classes}'. Give a list of names.")
    definition, wanted = labelling_definition(overrides or {}), checked_count(count)
    share_cores()
    from pretune.labelling.opening import open_session

    return open_session(folder, classes, labels, definition, Observer()).suggestions(wanted, Observer())


def _warn_of(definition: Definition) -> None:
    for warning in definition.warnings:
        warnings.warn(warning, stacklevel=3)
