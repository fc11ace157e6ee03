"""Holding Ctrl-C back until a safe moment. In the middle of a call to MLflow, it would leave the database locked."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress


class _UnwindError(Exception):
    """Tune frees its workers on an `Exception`, but not on a `KeyboardInterrupt`."""


@contextmanager
def deferred_interrupts() -> Iterator[Callable[[], None]]:
    """Yield a function that ends the block if an interrupt is being held. A second interrupt is not held."""
    held = False

    def hold(*_: object) -> None:
        nonlocal held
        if held:
            raise KeyboardInterrupt
        held = True

    def safe_point() -> None:
        if held:
            raise _UnwindError

    # Not all of `signal.Signals`, which on Windows has events that cannot have a handler.
    interrupting = [each for each in signal.valid_signals() if signal.getsignal(each) is signal.default_int_handler]
    numbers = interrupting if threading.current_thread() is threading.main_thread() else []
    for number in numbers:
        signal.signal(number, hold)
    try:
        with suppress(_UnwindError):
            yield safe_point
    finally:
        for number in numbers:
            signal.signal(number, signal.default_int_handler)
    if held:
        raise KeyboardInterrupt
