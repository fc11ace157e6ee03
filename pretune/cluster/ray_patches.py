"""Keeping what Ray prints, and what it does to this process, away from the user."""

import logging
import os
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, redirect_stdout
from pathlib import Path

from pretune.store.folder import LOG_HEADING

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
