"""`pretune selftest`."""

import sys
from functools import partial

import typer

from pretune.cli import flags


def selftest(device: flags.DeviceFlag = None) -> None:
    """Check a GPU against the CPU, and time it.

    It uses random weights, so nothing is downloaded. It prints a table that you can paste into a report.

    \b
    Example:
      pretune selftest --device cuda
    """
    from pretune.backbone.compute import compute_on
    from pretune.selftest.table import run_selftest

    compute = compute_on(device, partial(print, "Note:", file=sys.stderr))
    if compute.device == "cpu":
        print("Note: There is no GPU to check, so the CPU is held against itself.", file=sys.stderr)
    if not run_selftest(compute, partial(print, flush=True)):
        raise typer.Exit(1)
