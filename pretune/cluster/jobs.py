"""A search as a Ray job: what goes to the cluster, with only the credentials that it needs, and the Jobs API."""

import logging
import os
import platform
import re
import shlex
import tempfile
import time
import uuid
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any, Self

import yaml

from pretune.backbone.names import HUB, PINNED_REVISIONS, PUBLISHED_BACKBONES, hub_place
from pretune.cluster.connecting import RAY_ENVIRONMENT, TOKEN_REMEDY, environment, replaced
from pretune.config.definition import DESCRIPTIONS_FILE, Definition
from pretune.config.keys import key_of
from pretune.config.layers import SENT_AS_SHIPPED
from pretune.config.settings import S3, SETTINGS
from pretune.errors import InputError, cause_of
from pretune.paths import PACKAGE, write_atomically
from pretune.tracking.store import TRACKING_VARIABLE, shown_uri

_HUB_TOKEN = "HF_TOKEN"
_MLFLOW_LOGIN = ("MLFLOW_TRACKING_USERNAME", "MLFLOW_TRACKING_PASSWORD", "MLFLOW_TRACKING_TOKEN")
_S3_LOGIN = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
_S3_PLACE = ("AWS_REGION", "AWS_DEFAULT_REGION", "AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3")
_OLDEST_PYTHON = (3, 11)
_HUB_SECONDS = 10
_ON_THE_HEAD = "in the head's environment before Ray starts there"

# Ray would follow SIGTERM with SIGKILL after 3 s, which is too soon to close MLflow's run.
_SECONDS_TO_STOP = {"RAY_JOB_STOP_WAIT_TIME_S": "60"}

_OUT = "pretune.out"
_SECONDS_BETWEEN_LOOKS = 1


def needed_variables(
    definition: Definition, tracking_uri: str | None, given: Collection[str], note: Callable[[str], None]
) -> dict[str, str]:
    """Return those that are set here. The hub is not asked if the user has `given` the token anyway."""
    needed: list[str] = []
    if os.environ.get(_HUB_TOKEN) and _HUB_TOKEN not in given and _any_needs_a_token(definition, note):
        needed.append(_HUB_TOKEN)
    if tracking_uri:
        needed += _MLFLOW_LOGIN
    if definition.settings.storage and definition.settings.storage.startswith(S3):
        needed += [*_S3_LOGIN, *_S3_PLACE]
    return {name: os.environ[name] for name in needed if name in os.environ}


def check_versions(ray_version: str, python: str, note: Callable[[str], None]) -> None:
    """These are the cluster's. It runs this very pretune, which suits one Ray. An earlier one would log credentials."""
    own_ray, own_python = metadata.version("ray"), platform.python_version()
    if _release(ray_version) != _release(own_ray):
        raise InputError(
            f"The cluster has Ray {ray_version}, and this pretune needs {_release(own_ray)}, so nothing was sent. "
            f"Install the same pretune on every node, or run there: pip install 'ray[default,tune]=={own_ray}'"
        )
    if tuple(map(int, _release(python).split("."))) < _OLDEST_PYTHON:
        raise InputError(
            f"The cluster has Python {python}, which is too old for pretune, so nothing was sent. "
            f"Start it with Python {_release(own_python)}."
        )
    if _release(python) != _release(own_python):
        note(f"The cluster has Python {python}, and this machine {own_python}. Any plugins must run on both.")


def _release(version: str) -> str:
    return ".".join(version.split(".")[:2])


def _any_needs_a_token(definition: Definition, note: Callable[[str], None]) -> bool:
    """The models that open_clip lists are public, and so are the default ones."""
    backbones = (name for name in definition.backbones if name.startswith(HUB) and name not in PUBLISHED_BACKBONES)
    places = filter(None, map(hub_place, [*backbones, *(definition.settings.encoders or [])]))
    return any(_is_restricted(repository, note) for repository, _ in places if repository not in PINNED_REVISIONS)


def _is_restricted(repository: str, note: Callable[[str], None]) -> bool:
    """Ask the hub as a stranger, for whom a private model does not exist."""
    from huggingface_hub import model_info
    from huggingface_hub.errors import RepositoryNotFoundError

    try:
        return bool(model_info(repository, token=False, timeout=_HUB_SECONDS).gated)
    except RepositoryNotFoundError:
        return True
    except Exception as error:  # its HTTP library's errors have no base in common with its own
        note(
            f"The hub did not say whether {repository} is public ({cause_of(error)}), so {_HUB_TOKEN} is not sent "
            f"for it. If it is gated or private, add --env {_HUB_TOKEN}, or set that {_ON_THE_HEAD}."
        )
        return False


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


@dataclass(frozen=True)
class Job:
    """A submitted search, as Ray last reported it."""

    id: str
    """The id that `status` and `stop` take."""
    state: str
    """One of `pending`, `running`, `succeeded`, `failed` and `stopped`."""
    exit_status: int | None
    """The search's exit status, or `null` if it has none yet."""
    out: str
    """The search's folder on the head node."""
    message: str
    """What Ray says about the job."""

    @property
    def ended(self) -> bool:
        return self.state not in ("pending", "running")


class Jobs:
    """Submits, follows and stops searches on the cluster at one address."""

    def __init__(self, address: str) -> None:
        if not re.fullmatch(r"https?://[^\s@]+", address):
            raise InputError("--address needs the Jobs API's, as in http://127.0.0.1:8265, without a password in it.")
        self.address = address = address.rstrip("/")
        # Ray would let these two variables overrule the address.
        with environment(RAY_ENVIRONMENT | dict.fromkeys(("RAY_API_SERVER_ADDRESS", "RAY_ADDRESS"), address)):
            from ray.job_submission import JobSubmissionClient

            with self._asking():
                self._client = JobSubmissionClient(address)

    def submit(self, submission: JobSubmission, note: Callable[[str], None]) -> Job:
        ray_version = str(self._client._server_ray_version)  # the client has asked for it, and has no call to tell it
        with self._asking():
            reply = self._client._do_request("GET", "/api/v0/cluster_metadata")
            python = reply.json()["data"].get("pythonVersion") if reply.ok else None
        check_versions(ray_version, python or platform.python_version(), note)  # which an earlier Ray may not tell
        job_id = f"pretune-{uuid.uuid4().hex[:8]}"
        with tempfile.TemporaryDirectory() as folder, self._asking():
            self._client.submit_job(
                entrypoint=submission.command,
                submission_id=job_id,
                runtime_env=submission.runtime_env(Path(folder)),
                metadata={_OUT: submission.out.as_posix()},
            )
        return self.job(job_id)

    def every(self) -> list[Job]:
        """Return pretune's jobs, the oldest first."""
        with self._asking():
            ours = [each for each in self._client.list_jobs() if _OUT in (each.metadata or {})]
        return [*map(_job_of, sorted(ours, key=lambda each: each.start_time or 0))]

    def job(self, job_id: str) -> Job:
        if found := next((job for job in self.every() if job.id == job_id), None):
            return found
        raise InputError(f"{self.address} has no search '{job_id}'. List them: pretune status --address {self.address}")

    def log(self, job_id: str) -> str:
        with self._asking():
            return str(self._client.get_job_logs(job_id))

    def follow(self, job_id: str, show: Callable[[str], object]) -> Job:
        """Show the log from its start as it grows, until the job ends."""
        shown = 0
        while True:
            job, log = self.job(job_id), self.log(job_id)
            show(log[shown:])
            shown = max(shown, len(log))
            if job.ended:
                return job
            time.sleep(_SECONDS_BETWEEN_LOOKS)

    def stop(self, job_id: str) -> Job:
        """Return once it has ended."""
        self.job(job_id)
        with self._asking():
            self._client.stop_job(job_id)
        return self.follow(job_id, len)

    @contextmanager
    def _asking(self) -> Iterator[None]:
        from ray.exceptions import AuthenticationError

        try:
            with replaced(logging.root.manager, "disable", logging.WARNING):
                yield
        except AuthenticationError as error:
            raise InputError(f"{self.address} refused this machine. {TOKEN_REMEDY}.") from error
        except (OSError, RuntimeError, ValueError) as error:
            raise InputError(
                f"Ray's Jobs API at {self.address} cannot be used: {cause_of(error)}. Check the address and any "
                "tunnel. The head needs the package ray[default]. A search that is already running there goes on."
            ) from error


def _job_of(details: Any) -> Job:
    state, message = details.status.value.lower(), cause_of(details.message) if details.message else ""
    return Job(details.submission_id, state, details.driver_exit_code, details.metadata[_OUT], message)
