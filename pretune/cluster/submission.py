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
from pretune.config.descriptions import DESCRIPTIONS_FILE
from pretune.config.editions import earlier_file
from pretune.config.spec import Spec
from pretune.errors import InputError
from pretune.paths import PACKAGE
from pretune.runs.records import UNSTATED_SETTINGS
from pretune.tracking.store import TRACKING_VARIABLE, shown_uri

# Ray would follow SIGTERM with SIGKILL after 3 s, which is too soon to close MLflow's run.
_SECONDS_TO_STOP = {"RAY_JOB_STOP_WAIT_TIME_S": "60"}


@dataclass(frozen=True)
class JobSubmission:
    """A search made ready to run as a Ray job: its command, its files and its variables."""

    spec: Spec
    out: Path
    """On the head. Unless it is absolute, it lies in the home folder there."""
    variables: dict[str, str]
    earlier: Sequence[Spec]
    """The same command in earlier editions. Only the head can tell whether it has a search that began in one."""
    earlier_outs: Sequence[Path]

    @classmethod
    def of(
        cls,
        spec: Spec,
        out: Path | None,
        tracking_uri: str | None,
        more: Sequence[str],
        earlier: Sequence[Spec] = (),
        note: Callable[[str], None] = lambda _: None,
    ) -> Self:
        """`more` has variables as NAME=VALUE, or as NAME for its value here."""
        given = dict(map(_variable, more))
        variables = needed_variables(spec, tracking_uri, given, note)
        if tracking_uri:
            shown_uri(tracking_uri)
            variables[TRACKING_VARIABLE] = tracking_uri  # it may hold a password, and the command is shown to all
        variables |= given
        earlier_outs = [] if out else [each.default_folder() for each in earlier]
        return cls(spec, out or spec.default_folder(), variables, earlier, earlier_outs)

    @property
    def command(self) -> str:
        """A job starts in a folder that Ray deletes, so this leaves it. The shell is the head's, on Linux."""
        file = shlex.quote(self._file)
        earlier = [f"--earlier-out={path.as_posix()}" for path in self.earlier_outs]
        out = shlex.join([f"--out={self.out.as_posix()}", *earlier])
        return f'space="$PWD"/{file} && cd && exec python -P -m pretune search --address auto --space "$space" {out}'

    def runtime_env(self, folder: Path) -> dict[str, Any]:
        """Fill the folder with the files to send."""
        for plugin in self.spec.registry.plugins:
            plugin.write(folder / "plugins" / plugin.name)
        if self.spec.descriptions:
            write_atomically(folder / DESCRIPTIONS_FILE, self.spec.descriptions.to_json())
        write_atomically(folder / self._file, _search_file(self.spec))
        for spec in self.earlier:
            write_atomically(earlier_file(folder / self._file, spec.edition), _search_file(spec))
        return {"working_dir": str(folder), "py_modules": [str(PACKAGE)], "env_vars": _SECONDS_TO_STOP | self.variables}

    @property
    def _file(self) -> str:
        return f"{self.spec.name}.yaml"


def _search_file(spec: Spec) -> bytes:
    # A search that the head holds keeps its own values of these, unless the user has given others.
    left_open = UNSTATED_SETTINGS.keys() - spec.given
    document = {key: value for key, value in spec.as_document().items() if key not in left_open}
    if spec.registry.plugins:
        document["plugins"] = [f"plugins/{plugin.name}" for plugin in spec.registry.plugins]
    if spec.descriptions:
        document["descriptions"] = DESCRIPTIONS_FILE
    return yaml.safe_dump(document, sort_keys=False).encode()


def _variable(typed: str) -> tuple[str, str]:
    name, equals, value = typed.partition("=")
    if not re.fullmatch(r"[A-Za-z_]\w*", name):
        raise InputError(f"--env needs NAME=VALUE, or the NAME of a variable that is set here, but got '{name}'.")
    if not equals and name not in os.environ:
        raise InputError(f"--env {name}: no such variable is set here. Set it, or give {name}=VALUE.")
    return name, value if equals else os.environ[name]
