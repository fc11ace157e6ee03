"""Starting a Ray of our own, on loopback and asking nothing of any other host, or joining a cluster that is running."""

import logging
import os
import platform
import re
import socket
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING

from pretune.errors import InputError, cause_of
from pretune.ownership import LOG_HEADING
from pretune.paths import PACKAGE
from pretune.process import deferred_interrupts, memory_limit

if TYPE_CHECKING:
    import psutil

RAY_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled://",
    # Under `uv run`, Ray would upload the working folder and build a new environment for each worker.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    # Tune would swallow Ctrl-C and return as if the search had ended.
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    # Its snapshots are never restored, and grow with the number of trials.
    "TUNE_GLOBAL_CHECKPOINT_S": "1000000000",
}

_LOCAL_ENVIRONMENT = {
    # Loopback only. Otherwise Ray listens on the LAN, and finds its address there by way of a public DNS server.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    # At Ray's low priority, any busy process starves one of a worker's threads, and the others wait for it.
    "RAY_worker_niceness": "0",
}
# Ray adds about 70 characters for its sockets, whose paths may have 103.
_LONGEST_TEMP_FOLDER = 30
_ALLOCATED = "SLURM_CPUS_ON_NODE"

TOKEN_REMEDY = "Give the cluster's token in RAY_AUTH_TOKEN, or in ~/.ray/auth_token"

_IN_A_JOB = "RAY_JOB_CONFIG_JSON_ENV_VAR"


@contextmanager
def diverted_to(log_file: Path) -> Iterator[None]:
    """Send Ray's logging, prints and warnings to a file."""
    from ray import tune

    with log_file.open("a", buffering=1, encoding="utf-8") as file, redirect_stdout(file), ExitStack() as stack:
        file.write(LOG_HEADING)
        for name in ("ray", tune.__name__):
            stack.enter_context(replaced(logging.getLogger(name), "handlers", [logging.StreamHandler(file)]))
            stack.enter_context(replaced(logging.getLogger(name), "propagate", False))
        stack.enter_context(replaced(logging, "raiseExceptions", False))  # a full disk would print one for each line
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", module=r"ray\b")
        yield


@contextmanager
def starting(log_file: Path) -> Iterator[None]:
    """While Ray starts, its C++ core writes to standard error, and would replace the handler of SIGTERM."""
    from ray._private import ray_constants, utils

    stderr = os.dup(2)
    try:
        with log_file.open("ab") as file:
            os.dup2(file.fileno(), 2)
        # Its Python handlers would exit in silence, and the core's would abort the process three seconds later.
        with (
            replaced(utils, "set_sigterm_handler", skip),
            replaced(ray_constants, "RAY_DISABLE_FAILURE_SIGNAL_HANDLER", True),
        ):
            yield
    finally:
        os.dup2(stderr, 2)
        os.close(stderr)


@contextmanager
def environment(variables: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(before)


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Reading the attribute first makes a Ray that has renamed it fail here, before it can reach the network."""
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


def skip(*args: object, **kwargs: object) -> None:
    pass


@contextmanager
def local_ray(log_file: Path, gpus: int | None = None) -> Iterator[None]:
    """Start Ray and stop it afterwards. A program that has already connected to one keeps that."""
    variables = RAY_ENVIRONMENT | _LOCAL_ENVIRONMENT
    with ExitStack() as stack:
        stack.enter_context(environment(variables | {"RAY_TMPDIR": stack.enter_context(_temp_folder())}))
        import ray
        from ray._private import node, ray_constants

        stack.enter_context(diverted_to(log_file))
        if not ray.is_initialized():
            stack.callback(ray.shutdown)
            # Ray reads the environment when it is imported, which the program may have done already.
            stack.enter_context(replaced(ray_constants, "ENABLE_RAY_CLUSTER", False))
            # The API server asks the clouds' metadata addresses where it runs, and no setting turns that off.
            with deferred_interrupts(), replaced(node.Node, "start_api_server", skip), starting(log_file):
                _start(gpus, log_file)
            if sys.platform != "win32":
                stack.enter_context(_agents_watched())
        yield


def _start(gpus: int | None, log_file: Path) -> None:
    import ray

    try:
        ray.init(
            address="local",
            num_cpus=_cores(),
            num_gpus=0 if platform.system() == "Darwin" else gpus,  # whose GPU Ray counts, and no trial uses
            object_store_memory=_store_bytes(),
            resources={"TPU": 0},  # looking for TPUs asks Google's metadata server
            include_dashboard=False,
            configure_logging=False,
            log_to_driver=False,
        )
    except Exception as error:  # Ray raises a bare one when it has waited too long for its own processes
        raise ChildProcessError(
            f"Ray could not start: {cause_of(error)}. If this machine is very busy, run the command again once it "
            f"is less so. Ray's own messages are in {log_file}."
        ) from error


@contextmanager
def _temp_folder() -> Iterator[str]:
    """Yield the user's folder for Ray's files, or a short link to it."""
    chosen = os.environ.get("RAY_TMPDIR")
    usual = tempfile.gettempdir() if sys.platform != "darwin" else "/tmp"
    if sys.platform == "win32" or len(os.fsencode(chosen or usual)) <= _LONGEST_TEMP_FOLDER:
        yield chosen or usual
    elif not chosen:
        yield "/tmp"
    else:
        with ExitStack() as stack:
            try:
                Path(chosen).mkdir(parents=True, exist_ok=True)
                link = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="pt", dir="/tmp")), "r")
                link.symlink_to(Path(chosen).absolute())
            except OSError as error:
                raise InputError(
                    f"RAY_TMPDIR is too long for Ray's sockets, and no short link to it can be made ({error}). "
                    f"Shorten it to {_LONGEST_TEMP_FOLDER} characters, in a folder that is writable."
                ) from error
            yield str(link)


def _store_bytes() -> int:
    """Ray heeds a container's limit, but would size its store by all the memory of a scheduler's machine."""
    from ray._private.utils import estimate_available_memory, resolve_object_store_memory

    available = min(estimate_available_memory(), memory_limit())
    return resolve_object_store_memory(available)


@contextmanager
def _agents_watched() -> Iterator[None]:
    """If this process is killed, so is Ray. But its agents would spend a minute trying to report that."""
    import psutil

    raylets = [child for child in psutil.Process().children() if child.name() == "raylet"]
    pids = [str(child.pid) for raylet in raylets for child in raylet.children() if _is_agent(child)]
    command = ["sh", "-c", 'read -r _; kill -9 "$@"', "-", *pids]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL, start_new_session=True) as watch:
        try:
            yield
        finally:
            watch.kill()


def _is_agent(process: "psutil.Process") -> bool:
    """Workers, which end by themselves, have process groups of their own."""
    if sys.platform == "win32":
        return False
    try:
        return os.getpgid(process.pid) == os.getpgrp()
    except ProcessLookupError:
        return False


def _cores() -> int:
    """Ray heeds a container's limit, but would take all of a machine that a scheduler has shared out."""
    from ray._private.utils import get_num_cpus

    limits = [int(get_num_cpus(override_docker_cpu_warning=True)), *map(int, os.environ.get(_ALLOCATED, "").split())]
    if sys.platform == "linux":
        limits.append(len(os.sched_getaffinity(0)))
    return max(1, min(limits))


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
