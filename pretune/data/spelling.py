"""Finding a file whose name is written otherwise: in another Unicode form or letter case, or percent-encoded."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from unicodedata import normalize
from urllib.parse import unquote

from pretune.data.files import lies_in, written_path


@dataclass
class Speller:
    """Spells paths from a root as the disk does. Each folder is listed once."""

    root: Path
    _folders: dict[str, str] = field(default_factory=dict)
    _names: dict[str, set[str]] = field(default_factory=dict)
    _by_key: dict[str, dict[str, list[str]]] = field(default_factory=dict)

    def on_disk(self, path: str) -> str:
        """A path that leads to a file as it is, or to none in any spelling, stays as it is."""
        found = self._find(path) or self._find(written_path(unquote(path))) or path
        return path if found == path or lies_in(self.root, path) else found

    def _find(self, path: str) -> str | None:
        name = path.rpartition("/")[2]
        folder = self._folder(path.removesuffix(name))
        if name in self._listed(folder):
            return folder + name
        alike = self._alike(folder).get(_key(name), [])
        return folder + alike[0] if len(alike) == 1 else None

    def _folder(self, written: str) -> str:
        """A folder's path is empty, or ends with a slash."""
        if written not in self._folders:
            is_there = not written.strip("/") or os.path.isdir(self.root / written)  # noqa: PTH112
            found = None if is_there else self._find(written.rstrip("/"))
            self._folders[written] = f"{found}/" if found else written
        return self._folders[written]

    def _listed(self, folder: str) -> set[str]:
        if folder not in self._names:
            try:
                self._names[folder] = {*os.listdir(self.root / folder)}  # noqa: PTH208
            except (OSError, ValueError):  # its files are named as missing once they are opened
                self._names[folder] = set()
        return self._names[folder]

    def _alike(self, folder: str) -> dict[str, list[str]]:
        if folder not in self._by_key:
            self._by_key[folder] = {}
            for name in self._listed(folder):
                self._by_key[folder].setdefault(_key(name), []).append(name)
        return self._by_key[folder]


def _key(name: str) -> str:
    return normalize("NFC", unquote(name)).casefold()
