"""The plugins that an export must carry: to train its configuration, and perhaps to run its prompt."""

from collections.abc import Callable
from pathlib import Path

from pretune.decision.search import Search
from pretune.errors import InputError, some
from pretune.model.saved import Prompt
from pretune.parts.core.identities import PASSED, changed_pieces, digests_of_plugin, owners
from pretune.parts.core.merging import NONE
from pretune.parts.core.parameter import Params
from pretune.parts.core.plugins import Plugin
from pretune.parts.core.registry import BUILT_IN
from pretune.store.manifest import Manifest

PLUGINS_FOLDER = "plugins"


def carry_plugins(search: Search, prompt: Prompt, folder: Path, lacking: Callable[[str], None]) -> list[str]:
    """Copy the search's plugins and their modules if the winner needs them, and return their paths from the folder."""
    if BUILT_IN.knows(without_idle_switches(prompt.params)):
        return []
    places = {Path(place).name: Path(place) for place in search.settings.plugins or []}
    paths = []
    for name in owners(search.manifest.code):
        if name.startswith(PASSED):
            lacking(
                f"The part '{name.removeprefix(PASSED)}' was passed by a program, and only a plugin can be carried."
            )
            continue
        place, path = places.get(name, Path(name)), f"{PLUGINS_FOLDER}/{name}"
        paths.append(path)
        try:
            _unchanged(place, search.manifest).write(folder / path)
        except InputError as error:
            lacking(str(error))
    return paths


def without_idle_switches(params: Params) -> Params:
    """Return a configuration without the switches of the user's parts if they are all off, so that it needs none."""
    rest = {name: value for name, value in params.items() if name in BUILT_IN.parameters or value not in (False, NONE)}
    return rest if BUILT_IN.knows(rest) else params


def runs_added_parts(prompt: Prompt) -> bool:
    return prompt.parts != BUILT_IN.parts_of(prompt.params).for_inference().names()


def _unchanged(place: Path, manifest: Manifest) -> Plugin:
    def refusal(what: str) -> InputError:
        return InputError(f"{what} is gone or has changed since the search. Restore it, and export again.")

    if copies := [copy for copy in manifest.plugin_copies if copy.name == place.name]:
        return copies[0]
    if not place.is_file():
        raise refusal(f"The plugin {place}")
    plugin = Plugin.read(place)
    stored, now = manifest.code, digests_of_plugin(plugin)
    pieces = changed_pieces(plugin.name, stored, now, is_whole=manifest.is_code_whole)
    if plugin.name in pieces:
        raise refusal(f"The plugin {place}")
    if pieces:
        raise refusal(f"Code that the plugin {place} imports, in {some(pieces)},")
    return plugin
