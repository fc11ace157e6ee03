"""`pretune status`, of a search's folder or of a cluster's jobs."""

import json
import os
import re
import sys
from collections.abc import Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from pretune.cli import flags
from pretune.cli.jobs import ADDRESS_VARIABLE, show_jobs
from pretune.cli.quoting import quoted
from pretune.errors import InputError
from pretune.paths import user_path

if TYPE_CHECKING:
    from pretune.decision.search import Search
    from pretune.search.status import RunProgress, Status

_JOB_ID = re.compile(r"pretune-[0-9a-f]{8}")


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
    from pretune.report.tables import printable, table
    from pretune.search.status import Status, is_starting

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
    lines = ["", *_facts(found, search), "", *_next_steps(found, quoted(typed))]
    console.print(*map(printable, lines), sep="\n", soft_wrap=True)


def _heading(found: "Status", search: "Search") -> str:
    state = {"running": "is running", "stopped": "is unfinished, and not running", "finished": "has finished"}
    version = len(search.manifest.spaces)
    return f"{search.name} {state[found.state]}." + (f" Its space is at version {version}." if version > 1 else "")


def _facts(found: "Status", search: "Search") -> Iterator[str]:
    from pretune.report.cells import SCORE_HEADINGS, duration, percent
    from pretune.store.run import label, settings_text

    def described(run: "RunProgress", *, with_epoch: bool = False) -> str:
        facts = [run.name]
        if with_epoch and "epochs" in run.params:
            facts.append(f"epoch {run.epochs}/{run.params['epochs']}")
        if run.objective is not None:
            facts.append(f"val {SCORE_HEADINGS[found.metric or 'h']} {percent(run.objective)}")
        return f"{', '.join(facts)}  {settings_text(run.params, search.space.searched)}".rstrip()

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
    if found.seconds_left:
        yield f"About {duration(found.seconds_left)} of training is left, which the workers share."


def _next_steps(found: "Status", folder: str) -> Iterator[str]:
    if found.state == "stopped":
        yield f"Go on with it: pretune search --out {folder}"
    yield f"{'Watch' if found.state == 'running' else 'Compare'} the runs: pretune ui {folder}"
    yield f"Write a report: pretune report {folder}"
