"""Which credentials a submitted search gets: those that it needs, and only if Ray keeps them out of its logs."""

import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping

from pretune.backbone.names import HUB, PUBLISHED_BACKBONES
from pretune.config.definition import Definition
from pretune.config.settings import S3
from pretune.errors import cause_of, some
from pretune.tracking.store import without_password

_HUB_TOKEN = "HF_TOKEN"
_MLFLOW_LOGIN = ("MLFLOW_TRACKING_USERNAME", "MLFLOW_TRACKING_PASSWORD", "MLFLOW_TRACKING_TOKEN")
_S3_LOGIN = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
_S3_PLACE = ("AWS_REGION", "AWS_DEFAULT_REGION", "AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3")
# Before it, every node writes each job's variables to runtime_env_agent.log, which the dashboard shows.
_FIRST_DISCREET_RAY = (2, 61)
_HUB_SECONDS = 10
_ON_THE_HEAD = "in the head's environment before Ray starts there"


def needed_variables(
    definition: Definition, tracking_uri: str | None, given: Collection[str], note: Callable[[str], None]
) -> dict[str, str]:
    """Return those that are set here. The hub is not asked if the user has `given` the token anyway."""
    needed: list[str] = []
    if os.environ.get(_HUB_TOKEN) and _HUB_TOKEN not in given and _any_needs_a_token(definition.backbones, note):
        needed.append(_HUB_TOKEN)
    if tracking_uri:
        needed += _MLFLOW_LOGIN
    if definition.settings.storage and definition.settings.storage.startswith(S3):
        needed += [*_S3_LOGIN, *_S3_PLACE]
    return {name: os.environ[name] for name in needed if name in os.environ}


def safe_variables(variables: Mapping[str, str], ray_version: str, note: Callable[[str], None]) -> dict[str, str]:
    """Leave out every credential, if that Ray would log it."""
    withheld = [name for name, value in variables.items() if _is_credential(name, value)]
    if not withheld or _is_discreet(ray_version):
        return dict(variables)
    first = ".".join(map(str, _FIRST_DISCREET_RAY))
    note(
        f"Ray {ray_version} on the cluster may write a job's variables to its logs, so these are not sent: "
        f"{some(withheld, 10)}. Set them {_ON_THE_HEAD}, or upgrade it to Ray {first}."
    )
    return {name: value for name, value in variables.items() if name not in withheld}


def _any_needs_a_token(backbones: Iterable[str], note: Callable[[str], None]) -> bool:
    """The models that open_clip lists are public."""
    repositories = [name for name in backbones if name.startswith(HUB) and name not in PUBLISHED_BACKBONES]
    return any(_is_restricted(name.removeprefix(HUB), note) for name in repositories)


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


def _is_credential(name: str, value: str) -> bool:
    return name in (_HUB_TOKEN, *_MLFLOW_LOGIN, *_S3_LOGIN) or without_password(value) != value


def _is_discreet(ray_version: str) -> bool:
    """Nightly builds of any age call themselves 3.0.0.dev0, so only a release is trusted."""
    release = re.fullmatch(r"(\d+)\.(\d+)\.\d+", ray_version)
    return release is not None and (int(release[1]), int(release[2])) >= _FIRST_DISCREET_RAY
