"""Joining a Ray cluster that is already running."""

import os
import re
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from pretune.cluster.ray_patches import RAY_ENVIRONMENT, diverted_to, environment, starting
from pretune.errors import InputError, cause_of
from pretune.paths import PACKAGE

TOKEN_REMEDY = "Give the cluster's token in RAY_AUTH_TOKEN, or in ~/.ray/auth_token"

_IN_A_JOB = "RAY_JOB_CONFIG_JSON_ENV_VAR"


def host_and_port(address: str) -> tuple[str, int] | None:
    if address == "auto":
        return None
    if not (found := re.fullmatch(r"\[?([\w.:-]+?)\]?:(\d{1,5})", address)):
        raise InputError(
            f"--address got '{address}'. On one of the cluster's nodes, give its head as HOST:PORT, or auto. "
            "From anywhere else, use pretune submit --address http://HOST:8265."
        )
    return found[1], int(found[2])


def check_address(address: str) -> None:
    """Ray itself would try a wrong one for minutes."""
    try:
        if head := host_and_port(address):
            socket.create_connection(head, timeout=10).close()
    except (OSError, OverflowError) as error:
        raise InputError(
            f"No Ray answers at {address} ({cause_of(error)}). Give the address that ray start printed on the head."
        ) from error


@contextmanager
def joined_ray(address: str, log_file: Path) -> Iterator[None]:
    """The workers get this very pretune. In a job, they have the job's."""
    with environment(RAY_ENVIRONMENT), ExitStack() as stack:
        import ray
        from ray.exceptions import AuthenticationError

        if ray.is_initialized():
            raise InputError("This program is already connected to a Ray. Leave the address out to use that one.")
        stack.enter_context(diverted_to(log_file))
        stack.callback(ray.shutdown)
        code = None if _IN_A_JOB in os.environ else {"py_modules": [str(PACKAGE)]}
        try:
            with starting(log_file):
                ray.init(address, runtime_env=code, configure_logging=False, log_to_driver=False)
        except AuthenticationError as error:
            raise InputError(f"The Ray at {address} refused this machine. {TOKEN_REMEDY}.") from error
        except (ConnectionError, RuntimeError) as error:
            raise InputError(
                f"The Ray at {address} cannot be joined: {cause_of(error)}. Run this on one of its nodes, with the "
                "same versions of Ray and Python, or use pretune submit."
            ) from error
        yield
