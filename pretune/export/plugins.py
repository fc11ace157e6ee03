"""The plugins that an export must carry: to train its configuration, and perhaps to run its prompt."""

from collections.abc import Callable
from pathlib import Path

from pretune.atomic import write_atomically
from pretune.errors import InputError
from pretune.model.saved import Prompt
from pretune.parts.core.merging import NONE
from pretune.parts.core.parameter import Params
from pretune.parts.core.plugins import Plugin
from pretune.parts.core.registry import BUILT_IN, PASSED
from pretune.runs.stored import StoredSearch

PLUGINS_FOLDER = "plugins"


def carry_plugins(search: StoredSearch, prompt: Prompt, folder: Path, lacking: Callable[[str], None]) -> list[str]:
    """Copy the search's plugins if the winner's parameters need them, and return their paths from the folder."""
    if BUILT_IN.knows(without_idle_switches(prompt.params)):
        return []
    places = {Path(place).name: Path(place) for place in search.settings.plugins or []}
    paths = []
    for name, digest in search.manifest.identity["plugins"].items():
        if name.startswith(PASSED):
            lacking(
                f"The part '{name.removeprefix(PASSED)}' was passed by a program, and only a plugin can be carried."
            )
            continue
        place, path = places.get(name, Path(name)), f"{PLUGINS_FOLDER}/{name}"
        paths.append(path)
        if plugin := _unchanged(place, digest):
            write_atomically(folder / path, plugin.source)
        else:
            lacking(f"The plugin {place} is gone or has changed since the search. Restore it, and export again.")
    return paths


def without_idle_switches(params: Params) -> Params:
    """Return a configuration without the switches of the user's parts if they are all off, so that it needs none."""
    rest = {name: value for name, value in params.items() if name in BUILT_IN.parameters or value not in (False, NONE)}
    return rest if BUILT_IN.knows(rest) else params


def runs_added_parts(prompt: Prompt) -> bool:
    return prompt.parts != BUILT_IN.parts_of(prompt.params).for_inference().names()


def _unchanged(place: Path, digest: str) -> Plugin | None:
    try:
        plugin = Plugin.read(place)
    except InputError:
        return None
    return plugin if plugin.digest == digest else None
