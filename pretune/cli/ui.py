"""`pretune ui`."""

import sys
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from pretune.cli import flags


def ui(
    folder: Annotated[
        Path | None,
        Argument(metavar="[DIR]", help="A search's folder. By default it is the latest search under runs/."),
    ] = None,
    port: Annotated[
        int | None,
        Option(min=1, max=65535, help="The port to serve on. By default it is 5000, or any free one if that is taken."),
    ] = None,
    tracking_uri: flags.TrackingFlag = None,
) -> None:
    """Browse a search's runs in MLflow's web interface.

    The search may still be running. The page is served to this machine only, until you press Ctrl-C. Its link holds a
    fresh secret, without which every request is refused.

    \b
    Examples:
      pretune ui
      pretune ui runs/my_search --port 5001
    """
    from pretune.tracking.ui import serve

    note = partial(print, file=sys.stderr)
    note("Opening MLflow, which takes a few seconds")
    serve(folder, tracking_uri, port, lambda page: print(f"Open {page}", flush=True), note)
