"""The command line: a function for each verb, which parses and prints and does nothing else."""

import atexit
import gc
import io
import os
import signal
import sys
import warnings
from typing import Annotated

import typer

from pretune import __version__
from pretune.cli.jobs import stop, submit
from pretune.cli.keys import help_text
from pretune.cli.labelling import label
from pretune.cli.looking import compare, report, status, ui
from pretune.cli.machine import cache, data, fetch, selftest
from pretune.cli.prompts import evaluate, explain, export, import_checkpoint, predict
from pretune.cli.training import check, reproduce, search, train
from pretune.data.formats import allow_large_images
from pretune.errors import InputError
from pretune.process import keep_freed_memory, share_cores
from pretune.results import DivergedError

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)
for configured in (search, train, check):
    app.command(epilog=help_text())(configured)
app.command()(label)
for verb in (status, compare, data, predict, evaluate, explain, report, export, ui, reproduce, cache, selftest):
    app.command()(verb)
for cluster_verb in (submit, stop, fetch):
    app.command()(cluster_verb)
app.command("import")(import_checkpoint)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"pretune {__version__}")
        raise typer.Exit


@app.callback()
def _pretune(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version, and exit.")
    ] = False,
) -> None:
    """Find the best learned prompt for a frozen vision-language model on a few labelled images.

    'pretune COMMAND --help' explains a command, and 'pretune check KEY' explains a setting or a parameter.

    \b
    Example:
      pretune search --space classifier --data photos
    """


def main() -> None:
    """Every command ends with one of these exit statuses.

    - 0 means that it did what was asked.
    - 1 means a failure: training diverged, the self-test found a fault, no trial completed, or the results could not be
      written.
    - 2 means bad input. The message names the cause and the remedy.
    - 130 means that it was interrupted by Ctrl-C, SIGTERM or SIGHUP.
    """
    for number in signal.Signals:
        # These end pretune as Ctrl-C does, unless they are being ignored, as under nohup.
        if number.name in ("SIGTERM", "SIGHUP", "SIGBREAK") and signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, signal.default_int_handler)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # On Windows, output to a file would have the local code page, which lacks most languages' letters.
        encoding = "utf-8" if sys.platform == "win32" else None
        sys.stdout.reconfigure(encoding=encoding, errors="backslashreplace")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    allow_large_images()
    warnings.filterwarnings("ignore", module=r"PIL\.")  # about metadata, and without the file's name
    keep_freed_memory()
    share_cores()
    atexit.register(gc.freeze)  # or Python spends a second collecting the libraries' objects as it exits
    try:
        app(prog_name="pretune")
    except (InputError, DivergedError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
