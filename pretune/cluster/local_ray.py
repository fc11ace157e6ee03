"""A Ray of our own on this machine: on loopback, asking nothing of any other host, and silent."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil

from pretune.cluster.ray_patches import RAY_ENVIRONMENT, diverted_to, environment, replaced, skip, starting
from pretune.errors import InputError, cause_of
from pretune.interrupts import deferred_interrupts
from pretune.memory import memory_limit

_LOCAL_ENVIRONMENT = {
    # Loopback only. Otherwise Ray listens on the LAN, and finds its address there by way of a public DNS server.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    # At Ray's low priority, any busy process starves one of a worker's threads, and the others wait for it.
    "RAY_worker_niceness": "0",
}
# Ray adds about 70 characters for its sockets, whose paths may have 103.
_LONGEST_TEMP_FOLDER = 30
_ALLOCATED = "SLURM_CPUS_ON_NODE"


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
            num_gpus=gpus,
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
    raylets = [child for child in psutil.Process().children() if child.name() == "raylet"]
    pids = [str(child.pid) for raylet in raylets for child in raylet.children() if _is_agent(child)]
    command = ["sh", "-c", 'read -r _; kill -9 "$@"', "-", *pids]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL, start_new_session=True) as watch:
        try:
            yield
        finally:
            watch.kill()


def _is_agent(process: psutil.Process) -> bool:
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
