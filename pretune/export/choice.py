"""Which of a search's prompts is exported, and how far that choice can be trusted."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from pretune.data.sources import dataset_names, is_path
from pretune.decision.plan import what_is_lacking
from pretune.decision.search import Search
from pretune.errors import InputError, some
from pretune.paths import user_path
from pretune.store.run import Run


@dataclass(frozen=True)
class Chosen:
    run: Run
    dataset: str
    data: str
    """Where that data set is now."""
    moved: bool
    prompt: Path


def choose(search: Search, typed_data: str | None) -> Chosen:
    settings, run = search.settings, search.required_winner()
    sources = dict(zip(search.manifest.datasets, settings.sources, strict=True))
    dataset, data = _data(sources, typed_data)
    prompt = search.folder.prompt_path(run, dataset)
    assert prompt
    return Chosen(run, dataset, data, data != sources[dataset], prompt)


def doubts(search: Search) -> Iterator[str]:
    settings = search.settings
    if lack := what_is_lacking(search):
        yield f"The search is unfinished: {lack}. Its winner may yet change."
    if not (search.verdict and search.verdict.confirmed):
        if settings.validation.makes_classifier and not settings.confirm:
            return
        remedy = "Finish the search" if settings.confirm else "Run the search again with --set confirm=true"
        # A grid over seeds takes no confirmation.
        advice = "" if settings.seeds else f" {remedy} to try it on fresh seeds."
        yield f"The winner is unconfirmed: it led on one seed, which is partly luck.{advice}"
    elif search.verdict.unconfirmed_leaders and not settings.confirm:
        yield "Later trials lead on one seed. Run the search again with --set confirm=true to let them compete."


def _data(sources: dict[str, str], typed: str | None) -> tuple[str, str]:
    """Return a data set's name and its place. What was typed is a name, or a place that may be new."""
    if typed in sources and not (is_path(typed) and Path(typed).exists()):
        return typed, sources[typed]
    place = str(user_path(typed)) if typed and is_path(typed) else typed
    if len(sources) == 1:
        [(name, source)] = sources.items()
        return name, place or source
    if place:
        name = next((name for name, source in sources.items() if source == place), dataset_names([place])[0])
        if name in sources:
            return name, place
    raise InputError(
        f"This search has a winning prompt for each data set. Choose one with --data NAME: {some([*sources], 60)}."
    )
