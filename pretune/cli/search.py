"""`pretune search`."""

import json
import shlex
import sys
from dataclasses import asdict
from pathlib import Path

import typer

from pretune.cli import flags
from pretune.search.spec import load_spec


def search(
    space: flags.SpaceFlag,
    data: flags.DataFlag = None,
    backbone: flags.BackboneFlag = None,
    trials: flags.TrialsFlag = None,
    out: flags.OutFlag = None,
    assignments: flags.SetFlag = None,
    tracking_uri: flags.TrackingFlag = None,
    as_json: flags.JsonFlag = False,
) -> None:
    """Search for the best prompt. The same command again resumes the search."""
    spec = load_spec(space, flags.overrides(assignments, data=data, backbone=backbone, trials=trials))
    from pretune.cli.display import display, plain_console
    from pretune.report.leaderboard import summary
    from pretune.search import driver

    try:
        with display(spec.notes) as observer:
            result = driver.search(spec, out, tracking_uri, observer)
    except KeyboardInterrupt:
        print("Interrupted. Finished trials are saved, and the same command resumes.", file=sys.stderr)
        raise typer.Exit(130) from None

    console = plain_console(sys.stderr if as_json else sys.stdout)
    console.print("", *summary(result, spec.space), sep="")
    if len(result.trials) < spec.settings.trials and not result.exhausted:
        console.print("The time limit was reached. The same command goes on from here.")
    if result.best:
        where = ["--tracking-uri", result.tracking_uri] if tracking_uri else [_near(result.out)]
        console.print(f"\nBest trial's prompt: {_near(result.best.prompt or '')}", soft_wrap=True)
        if not result.best.balanced:
            console.print("It was trained on the base classes alone. --space classifier trains on all.", soft_wrap=True)
        console.print(
            f"Classify images with it: pretune predict {shlex.quote(_near(result.out))} IMAGES", soft_wrap=True
        )
        console.print(f"Next, compare the runs: {shlex.join(['pretune', 'ui', *where])}", soft_wrap=True)
    if as_json:
        print(json.dumps(asdict(result), indent=2))
    if result.trials and not result.best:
        print(f"Error: no trial completed. Tracebacks, if any, are in {result.out}/ray.log", file=sys.stderr)
        raise typer.Exit(1)


def _near(path: str) -> str:
    """Shorten a path under the working folder."""
    return str(Path(path).relative_to(Path.cwd())) if Path(path).is_relative_to(Path.cwd()) else path
