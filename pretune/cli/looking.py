"""The commands that look at results: `status`, `report`, `ui` and `compare`."""

import json
import os
import re
import sys
from collections.abc import Iterator
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from pretune.cli import flags
from pretune.cli.flags import quoted
from pretune.cli.jobs import ADDRESS_VARIABLE, show_jobs
from pretune.errors import InputError
from pretune.inference.predictions import EVALUATION_KEYS, evaluation_definition
from pretune.paths import user_path

if TYPE_CHECKING:
    from pretune.comparing.scoring import TestData
    from pretune.decision.search import Search
    from pretune.observer import Observer
    from pretune.search.views import RunProgress, Status

_JOB_ID = re.compile(r"pretune-[0-9a-f]{8}")


_SIDE = "The first side: a search's folder, which stands for its winner, a run's folder, or a prompt file."


def status(
    which: Annotated[
        str | None,
        Argument(
            metavar="[FOLDER|JOB]",
            help="A search's folder, or a job's id as submit printed it. By default the cluster's jobs are listed.",
        ),
    ] = None,
    address: Annotated[
        str | None,
        Option(
            metavar="URL",
            help="The address of a cluster's Jobs API, as http://HOST:8265. Only jobs need it. By default it is the "
            f"variable {ADDRESS_VARIABLE}.",
        ),
    ] = None,
    follow: Annotated[
        bool,
        Option(
            "--follow", help="Show a job's whole log, until its search ends. By default only its last lines are shown."
        ),
    ] = False,
    as_json: flags.JsonFlag = False,
) -> None:
    """Show how far a search has come, in a folder or on a cluster.

    \b
    Examples:
      pretune status runs/my_search
      pretune status pretune-1a2b3c4d --address http://127.0.0.1:8265 --follow
    """
    is_job = not which or bool(_JOB_ID.fullmatch(which))
    is_here = bool(which and user_path(which).exists())
    if not address and (is_job or not is_here):
        address = os.environ.get(ADDRESS_VARIABLE)
    if address:
        show_jobs(address, which, follow, as_json)
    elif not which or (is_job and not is_here):
        raise InputError(f"Give a search's folder. For a submitted search, give --address or set {ADDRESS_VARIABLE}.")
    elif follow:
        raise InputError("--follow shows a submitted search's log, and a folder has none. Leave it out.")
    else:
        _show_folder(which, as_json)


def _show_folder(typed: str, as_json: bool) -> None:
    from pretune.cli.display import plain_console
    from pretune.decision.search import Search
    from pretune.report.sheets import printable, table
    from pretune.search.views import Status, is_starting

    path = user_path(typed)
    search = None if is_starting(path) else Search.open(path)
    found = Status.of(search) if search else Status(str(path), "running")
    if as_json:
        print(json.dumps(asdict(found), indent=2))
        return
    if not search:
        print(f"A pretune is using {typed}, and has stored no search yet. A new search first encodes its images.")
        return
    console = plain_console(sys.stdout)
    counts = {f"{role}s": asdict(each).values() for role, each in found.runs.items()}
    rows = ([role, *map(str, numbers)] for role, numbers in counts.items() if any(numbers))
    console.print(printable(_heading(found, search)), "", sep="\n", soft_wrap=True)
    console.print(table(["Runs", ">Complete", ">Pruned", ">Failed", ">Left"], rows))
    lines = ["", *_facts(found, search), *search.damage_remarks, "", *_next_steps(found, quoted(typed))]
    console.print(*map(printable, lines), sep="\n", soft_wrap=True)


def _heading(found: "Status", search: "Search") -> str:
    state = {"running": "is running", "stopped": "is unfinished, and not running", "finished": "has finished"}
    version = len(search.manifest.spaces)
    return f"{search.name} {state[found.state]}." + (f" Its space is at version {version}." if version > 1 else "")


def _facts(found: "Status", search: "Search") -> Iterator[str]:
    from pretune.decision.wording import SETTLED
    from pretune.formatting import SCORE_HEADINGS, duration, percent
    from pretune.store.run import label, settings_text

    def described(run: "RunProgress", *, with_epoch: bool = False) -> str:
        facts = [run.name]
        if with_epoch and "epochs" in run.params:
            facts.append(f"epoch {run.epochs}/{run.params['epochs']}")
        if run.objective is not None:
            facts.append(f"val {SCORE_HEADINGS[found.metric or 'h']} {percent(run.objective)}")
        return f"{', '.join(facts)}  {settings_text(run.params, search.definition.varied)}".rstrip()

    for run in found.begun:
        yield f"{'Running' if found.state == 'running' else 'Interrupted'}: {described(run, with_epoch=True)}"
    so_far = "" if found.state == "finished" else " so far"
    if found.best:
        yield f"Best trial{so_far}: {described(found.best)}"
    elif search.settings.chooses:
        yield "No trial has completed."
    if found.winner and found.winner != found.best:
        yield f"Winner{so_far}: {described(found.winner)}"
    if failed := next((run for run in search.runs if run.error), None):
        yield f"{label(failed)} failed: {failed.error}"
    if search.is_settled:
        yield SETTLED
    if found.seconds_left:
        yield f"About {duration(found.seconds_left)} of training is left, which the workers share."


def _next_steps(found: "Status", folder: str) -> Iterator[str]:
    if found.state == "stopped":
        yield f"Go on with it: pretune search --out {folder}"
    yield f"{'Watch' if found.state == 'running' else 'Compare'} the runs: pretune ui {folder}"
    yield f"Write a report: pretune report {folder}"


def report(
    folder: Annotated[Path, Argument(metavar="DIR", help="A search's folder. The search may still be running.")],
    out: Annotated[
        Path | None, Option(metavar="FOLDER", help="The folder to write to. By default it is DIR/report.")
    ] = None,
    tracking_uri: flags.TrackingFlag = None,
    data: Annotated[
        list[str] | None,
        Option(
            metavar="D",
            help="Where the search's images are, if they have moved. Repeat it for several data sets. By default "
            "they are sought where the search found them.",
        ),
    ] = None,
    backbone: flags.MovedBackboneFlag = None,
    row: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="The row of the table to compare with each other one. By default it is the winner, or else the last.",
        ),
    ] = None,
    upload_images: Annotated[
        bool,
        Option(
            "--upload-images",
            help="Send the page to --tracking-uri with your images in it. By default only the page in the folder, "
            "and the search's own store, have them.",
        ),
    ] = False,
) -> None:
    """Write a search's results as one HTML page.

    Its tables are also written as CSV, Markdown and LaTeX, and any figures for a paper as PDF. All the files are logged
    to MLflow.

    \b
    Example:
      pretune report runs/my_search
    """
    from pretune.decision.search import Search

    search = Search.open(user_path(folder))
    from pretune.cli.display import display
    from pretune.report.page.writing import log_report, write_report

    with display([]) as observer:
        files = write_report(search, user_path(out) if out else None, observer, data or (), backbone, row)
        run_id = log_report(search, files, tracking_uri, observer, upload_images=upload_images)
    print(f"Report: {files[0]}")
    if files[1:]:
        print("Its tables are beside it, as CSV, Markdown and LaTeX.")
    if figures := [file.name for file in files if file.suffix == ".pdf"]:
        print(f"So are its figures: {', '.join(figures)}")
    if run_id:
        print(f"Logged to the MLflow run {run_id}, under report/.")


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
    experiment: flags.ExperimentFlag = None,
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
    serve(folder, tracking_uri, port, lambda page: print(f"Open {page}", flush=True), note, experiment)


def compare(
    first: Annotated[str, Argument(metavar="A", help=_SIDE)],
    second: Annotated[str, Argument(metavar="B", help="The second side, given in any of the same ways.")],
    data: Annotated[
        str | None,
        Option(
            metavar="D",
            help="Labelled images to score both sides on. By default the predictions that the searches stored are "
            "compared. A prompt from train, import or export has none, and needs this flag.",
        ),
    ] = None,
    all_images: flags.AllImagesFlag = False,
    backbones: Annotated[
        list[str] | None,
        Option(
            "--backbone",
            metavar="B",
            help="Where to find the prompts' model, if it has moved. Give it twice if A and B have different "
            "models. By default the recorded names are used.",
        ),
    ] = None,
    device: flags.DeviceFlag = None,
    plugins: flags.PluginFlag = None,
    assignments: Annotated[
        list[str] | None, Option("--set", metavar="KEY=VALUE", help=flags.set_help(EVALUATION_KEYS))
    ] = None,
    as_json: flags.JsonFlag = False,
) -> None:
    """Compare two searches, runs or prompts on the same images.

    Each difference comes with a 95% interval. The flags --all-images, --backbone, --device, --plugin and --set need
    --data.

    \b
    Examples:
      pretune compare runs/coop runs/pre
      pretune compare runs/pre my_prompt.safetensors --data photos
    """
    scoring = {"all-images": all_images, "backbone": backbones, "device": device, "plugin": plugins, "set": assignments}
    if not data and (idle := [f"--{flag}" for flag, value in scoring.items() if value]):
        raise InputError(f"Without --data no prompt is scored, so there is no use for {', '.join(idle)}. Add --data D.")
    if backbones and len(backbones) > 2:
        raise InputError(f"--backbone was given {len(backbones)} times. Give it once for both, or once for each.")
    overrides = flags.overrides(assignments)
    if others := [key for key in overrides if key.partition(".")[0] not in EVALUATION_KEYS]:
        raise InputError(f"compare has no use for {', '.join(others)}. It takes {', '.join(EVALUATION_KEYS)}.")
    definition = evaluation_definition(data, overrides) if data else None
    from pretune.cli.display import display, plain_console
    from pretune.comparing import driver
    from pretune.report.terminal import comparison_summary

    def test_data(observer: "Observer") -> "TestData":
        from pretune.comparing.scoring import TestData

        assert definition
        return TestData(definition, all_images, flags.registry_with(plugins), device, observer)

    moved = (backbones[0], backbones[-1]) if backbones else (None, None)
    with display([]) as observer:
        result = driver.head_to_head(first, second, observer, test_data if definition else None, moved)
    if as_json:
        print(json.dumps(asdict(result), indent=2))
    else:
        console = plain_console(sys.stdout)
        for part in comparison_summary(result, first, second):
            console.print(part)
