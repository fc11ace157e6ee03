"""`pretune search`."""

import json
import sys
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

import typer

from pretune.cli import flags
from pretune.cli.quoting import quoted
from pretune.config.definition import Definition

if TYPE_CHECKING:
    from pretune.search.results import SearchResult


def search(
    space: flags.SpaceFlag = None,
    data: flags.DataListFlag = None,
    backbone: flags.BackboneFlag = None,
    trials: flags.TrialsFlag = None,
    out: flags.OutFlag = None,
    assignments: flags.SetFlag = None,
    device: flags.DeviceFlag = None,
    address: flags.AddressFlag = None,
    tracking_uri: flags.TrackingFlag = None,
    as_json: flags.JsonFlag = False,
) -> None:
    """Search for the best prompt.

    Running the same command again resumes the search, and so does --out alone.

    \b
    Examples:
      pretune search --space classifier --data photos --out runs/my_classifier
      pretune search --space encoders --data photos --trials 40 --set shots=8
      pretune search --out runs/my_classifier --trials 12
    """
    from pretune.search.resolving import resolve

    overrides = flags.overrides(assignments, data=data, backbone=backbone, device=device, trials=trials)
    definition, out = resolve(space, overrides, out)
    flags.check_places(out, address, tracking_uri)
    from pretune.cli.display import display, plain_console
    from pretune.decision.search import Search
    from pretune.report.leaderboard import summary
    from pretune.search import driver

    try:
        with display(definition.notes) as observer:
            result = driver.search(definition, out, tracking_uri, observer, address)
    except KeyboardInterrupt:
        print("Interrupted. Finished trials are saved, and the same command resumes.", file=sys.stderr)
        raise typer.Exit(130) from None

    console = plain_console(sys.stderr if as_json else sys.stdout)
    stored = Search.open(Path(result.out))
    console.print("", *summary(stored, exhausted=result.exhausted), sep="")
    console.print("", *_next_steps(result, definition, named_store=bool(tracking_uri)), sep="\n", soft_wrap=True)
    if as_json:
        print(json.dumps(asdict(result), indent=2))
    if result.trials and all(trial.state != "complete" for trial in result.trials):
        cause = next((f" The first cause: {trial.error}" for trial in result.trials if trial.error), "")
        print(f"Error: no trial completed.{cause} Tracebacks, if any, are in {result.out}/ray.log", file=sys.stderr)
        raise typer.Exit(1)


def _next_steps(result: "SearchResult", definition: Definition, *, named_store: bool) -> Iterator[str]:
    folder = quoted(_near(result.out))
    store = f" --tracking-uri {quoted(result.tracking_uri)}" if named_store else ""
    unconfirmed = result.verdict and (not result.verdict.confirmed or result.verdict.unconfirmed_leaders)
    if not result.finished and result.trials and all(trial.error for trial in result.trials):
        yield "The search stopped early, since every trial failed."
    elif not result.finished:
        yield "The time limit was reached. The same command goes on from here."
    elif unconfirmed and not (
        definition.settings.confirm or definition.settings.seeds or definition.settings.validation.makes_classifier
    ):
        yield "To rerun the leaders on fresh seeds, add --set confirm=true to the same command."
    if (winner := result.winner) and winner.prompt:
        yield f"Best prompt: {_near(winner.prompt)}"
        if not winner.balanced:
            yield "It was trained on the base classes alone. export --refit trains it on all."
        yield f"Classify images: pretune predict {folder} IMAGES"
    if result.classifier and (suspected := result.classifier.suspected_labels):
        yield f"Images with a likelier label than their own: {suspected:,}. The report shows them."
    yield f"Write a report: pretune report {folder}{store}"
    yield f"Compare the runs: pretune ui {folder}{store}"


def _near(path: str) -> str:
    """Shorten a path under the working folder."""
    return str(Path(path).relative_to(Path.cwd())) if Path(path).is_relative_to(Path.cwd()) else path
