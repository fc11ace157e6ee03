"""`pretune ui`."""

import sys
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from pretune.cli import flags


def ui(
    folder: Annotated[Path | None, Argument(metavar="[DIR]", help="A search's folder. By default the latest.")] = None,
    port: Annotated[int | None, Option(min=1, max=65535, help="By default 5000, or any if that is taken.")] = None,
    tracking_uri: flags.TrackingFlag = None,
) -> None:
    """Serve MLflow's web interface on a search, running or ended, to this machine only, until Ctrl-C."""
    from pretune.tracking.ui import serve

    note = partial(print, file=sys.stderr)
    note("Opening MLflow, which takes a few seconds")
    serve(folder, tracking_uri, port, lambda page: print(f"Open {page}", flush=True), note)
