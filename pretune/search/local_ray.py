"""A Ray of our own on this machine: on loopback, asking nothing of any other host, and silent."""

import logging
import os
import signal
import tempfile
import threading
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

_RAY_ENVIRONMENT = {
    # Loopback only. Otherwise Ray listens on the LAN, and finds its address there by way of a public DNS server.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled://",
    # At Ray's low priority, any busy process starves one of a worker's threads, and the others wait for it.
    "RAY_worker_niceness": "0",
    # Under `uv run`, Ray would upload the working folder and build a new environment for each worker.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
}
_TUNE_ENVIRONMENT = {
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    # Tune would swallow Ctrl-C and return as if the search had ended.
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    # Its snapshots are never restored, and grow with the number of trials.
    "TUNE_GLOBAL_CHECKPOINT_S": "1000000000",
}
# Ray adds about 70 characters for its sockets, whose paths may have 103.
_LONGEST_TEMP_FOLDER = 30


@contextmanager
def local_ray(log_file: Path, gpus: int | None = None) -> Iterator[None]:
    """Start Ray and stop it afterwards. A program that has already connected to one keeps that."""
    environment = _RAY_ENVIRONMENT | _TUNE_ENVIRONMENT
    if len(tempfile.gettempdir()) > _LONGEST_TEMP_FOLDER and os.name == "posix":
        environment["RAY_TMPDIR"] = os.environ.get("RAY_TMPDIR", "/tmp")
    with _environment(environment), ExitStack() as stack:
        import ray
        from ray._private import node, ray_constants

        stack.enter_context(_diverted_to(log_file))
        if not ray.is_initialized():
            stack.callback(ray.shutdown)
            # Ray reads the environment when it is imported, which the program may have done already.
            stack.enter_context(_replaced(ray_constants, "ENABLE_RAY_CLUSTER", False))
            with (
                # The API server asks the clouds' metadata addresses where it runs, and no setting turns that off.
                _replaced(node.Node, "start_api_server", _skip),
                _keeping_sigterm(),
                _native_stderr_to(log_file),
            ):
                ray.init(
                    address="local",
                    num_gpus=gpus,
                    resources={"TPU": 0},  # looking for TPUs asks Google's metadata server
                    include_dashboard=False,
                    configure_logging=False,
                    log_to_driver=False,
                )
        yield


@contextmanager
def _diverted_to(log_file: Path) -> Iterator[None]:
    """Send Ray's logging, prints and warnings to a file."""
    from ray import tune

    with log_file.open("a", encoding="utf-8") as file, redirect_stdout(file), ExitStack() as stack:
        for name in ("ray", tune.__name__):
            stack.enter_context(_replaced(logging.getLogger(name), "handlers", [logging.StreamHandler(file)]))
            stack.enter_context(_replaced(logging.getLogger(name), "propagate", False))
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", module=r"ray\b")
        yield


@contextmanager
def _keeping_sigterm() -> Iterator[None]:
    """Ray replaces the program's handler, in Python and again in C++."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)


@contextmanager
def _native_stderr_to(log_file: Path) -> Iterator[None]:
    """Ray's C++ core writes to standard error while it starts."""
    before = os.dup(2)
    try:
        with log_file.open("ab") as file:
            os.dup2(file.fileno(), 2)
        yield
    finally:
        os.dup2(before, 2)
        os.close(before)


@contextmanager
def _environment(variables: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(before)


@contextmanager
def _replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Reading the attribute first makes a Ray that has renamed it fail here, before it can reach the network."""
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


def _skip(*args: Any, **kwargs: Any) -> None:
    pass
