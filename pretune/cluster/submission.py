"""What goes to the cluster: this pretune, the search as one file, its plugins, and the variables that it needs."""

import os
import re
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import yaml

from pretune.atomic import write_atomically
from pretune.cluster.credentials import needed_variables
from pretune.config.definition import Definition
from pretune.config.descriptions import DESCRIPTIONS_FILE
from pretune.config.keys import key_of
from pretune.config.layers import SENT_AS_SHIPPED
from pretune.config.settings import SETTINGS
from pretune.errors import InputError
from pretune.paths import PACKAGE
from pretune.tracking.store import TRACKING_VARIABLE, shown_uri

# Ray would follow SIGTERM with SIGKILL after 3 s, which is too soon to close MLflow's run.
_SECONDS_TO_STOP = {"RAY_JOB_STOP_WAIT_TIME_S": "60"}


@dataclass(frozen=True)
class JobSubmission:
    """A search made ready to run as a Ray job: its command, its files and its variables."""

    definition: Definition
    out: Path
    """On the head. Unless it is absolute, it lies in the home folder there."""
    variables: dict[str, str]

    @classmethod
    def of(
        cls,
        definition: Definition,
        out: Path | None,
        tracking_uri: str | None,
        more: Sequence[str],
        note: Callable[[str], None] = lambda _: None,
    ) -> Self:
        """`more` has variables as NAME=VALUE, or as NAME for its value here."""
        given = dict(map(_variable, more))
        variables = needed_variables(definition, tracking_uri, given, note)
        if tracking_uri:
            shown_uri(tracking_uri)
            variables[TRACKING_VARIABLE] = tracking_uri  # it may hold a password, and the command is shown to all
        variables |= given
        return cls(definition, out or definition.default_folder(), variables)

    @property
    def command(self) -> str:
        """A job starts in a folder that Ray deletes, so this leaves it. The shell is the head's, on Linux."""
        file = shlex.quote(self._file)
        out = shlex.quote(f"--out={self.out.as_posix()}")
        return f'space="$PWD"/{file} && cd && exec python -P -m pretune search --address auto --space "$space" {out}'

    def runtime_env(self, folder: Path) -> dict[str, Any]:
        """Fill the folder with the files to send."""
        for plugin in self.definition.registry.plugins:
            plugin.write(folder / "plugins" / plugin.name)
        if self.definition.descriptions:
            write_atomically(folder / DESCRIPTIONS_FILE, self.definition.descriptions.to_json())
        for name, document in zip((SENT_AS_SHIPPED, self._file), _search_files(self.definition), strict=True):
            write_atomically(folder / name, yaml.safe_dump(document, sort_keys=False).encode())
        return {"working_dir": str(folder), "py_modules": [str(PACKAGE)], "env_vars": _SECONDS_TO_STOP | self.variables}

    @property
    def _file(self) -> str:
        return f"{self.definition.name}.yaml"


def _search_files(definition: Definition) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return what came from shipped files, and the user's own values on top. Defaults are in neither.

    Only the head can tell whether it holds a search that keeps its own in place of the first and of the defaults.
    """
    given = {key for key, setting in SETTINGS.items() if setting.attribute in definition.given}
    keys = given | {*map(key_of, definition.space.as_document())}
    shipped, own = definition.as_document(keys & definition.shipped), definition.as_document(keys - definition.shipped)
    if definition.registry.plugins:
        own["plugins"] = [f"plugins/{plugin.name}" for plugin in definition.registry.plugins]
    if definition.descriptions:
        own["descriptions"] = DESCRIPTIONS_FILE
    return shipped, {"extends": SENT_AS_SHIPPED, **own}


def _variable(typed: str) -> tuple[str, str]:
    name, equals, value = typed.partition("=")
    if not re.fullmatch(r"[A-Za-z_]\w*", name):
        raise InputError(f"--env needs NAME=VALUE, or the NAME of a variable that is set here, but got '{name}'.")
    if not equals and name not in os.environ:
        raise InputError(f"--env {name}: no such variable is set here. Set it, or give {name}=VALUE.")
    return name, value if equals else os.environ[name]
