"""A Ray of our own on this machine: on loopback, asking nothing of any other host, and silent."""

import os
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil

from pretune.cluster.ray_patches import RAY_ENVIRONMENT, diverted_to, environment, replaced, skip, starting
from pretune.interrupts import deferred_interrupts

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
    if len(tempfile.gettempdir()) > _LONGEST_TEMP_FOLDER and os.name == "posix":
        variables["RAY_TMPDIR"] = os.environ.get("RAY_TMPDIR", "/tmp")
    with environment(variables), ExitStack() as stack:
        import ray
        from ray._private import node, ray_constants

        stack.enter_context(diverted_to(log_file))
        if not ray.is_initialized():
            stack.callback(ray.shutdown)
            # Ray reads the environment when it is imported, which the program may have done already.
            stack.enter_context(replaced(ray_constants, "ENABLE_RAY_CLUSTER", False))
            # The API server asks the clouds' metadata addresses where it runs, and no setting turns that off.
            with deferred_interrupts(), replaced(node.Node, "start_api_server", skip), starting(log_file):
                ray.init(
                    address="local",
                    num_cpus=_cores(),
                    num_gpus=gpus,
                    resources={"TPU": 0},  # looking for TPUs asks Google's metadata server
                    include_dashboard=False,
                    configure_logging=False,
                    log_to_driver=False,
                )
            if os.name == "posix":
                stack.enter_context(_agents_watched())
        yield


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
    try:
        return os.getpgid(process.pid) == os.getpgrp()
    except ProcessLookupError:
        return False


def _cores() -> int:
    """Ray heeds a container's limit, but would take all of a machine that a scheduler has shared out."""
    from ray._private.utils import get_num_cpus

    limits = [int(get_num_cpus(override_docker_cpu_warning=True)), *map(int, os.environ.get(_ALLOCATED, "").split())]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    return max(1, min(limits))
