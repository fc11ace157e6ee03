"""`pretune reproduce`."""

import json
import sys
from dataclasses import asdict
from typing import Annotated

import typer

from pretune.cli import flags
from pretune.cli.quoting import quoted
from pretune.published.tables import TABLES


def reproduce(
    table: Annotated[
        str | None,
        typer.Argument(metavar="TABLE", help=f"One of {', '.join(TABLES)}. By default the tables are only listed."),
    ] = None,
    data: flags.DataListFlag = None,
    backbone: flags.BackboneFlag = None,
    targets: Annotated[
        list[str] | None,
        typer.Option(
            "--target",
            metavar="D",
            help="The data that cross-dataset or domain-shift scores its prompts on. Repeat it for more. By default "
            "it is the paper's.",
        ),
    ] = None,
    out: flags.OutFlag = None,
    assignments: flags.SetFlag = None,
    device: flags.DeviceFlag = None,
    address: flags.AddressFlag = None,
    tracking_uri: flags.TrackingFlag = None,
    as_json: flags.JsonFlag = False,
) -> None:
    """Run a paper's table, and print it beside the paper's figures.

    Each table has its own search file, which names the paper's data sets and backbone. The data sets are sought in the
    folder that the variable PRETUNE_DATA names. Running the same command again resumes.

    \b
    Examples:
      pretune reproduce
      pretune reproduce residual --data eurosat
    """
    if table is None:
        about = {name: f"{each.title} ({each.source})" for name, each in TABLES.items()}
        print(json.dumps(about) if as_json else "\n".join(f"{name:16}{text}" for name, text in about.items()))
        return
    from pretune.published.request import TableRequest

    request = TableRequest.of(
        table, flags.overrides(assignments, data=data, backbone=backbone, device=device), targets, out
    )
    flags.check_places(request.folder, address, tracking_uri)
    from pretune.cli.display import display, plain_console
    from pretune.published import reproduction
    from pretune.report.leaderboard import terminal_table
    from pretune.report.reproduced import reproduction_sheet
    from pretune.report.tables import printable

    try:
        with display(request.definition.notes) as observer:
            result = reproduction.reproduce(request, request.folder, tracking_uri, observer, address)
    except KeyboardInterrupt:
        print("Interrupted. Finished runs are saved, and the same command resumes.", file=sys.stderr)
        raise typer.Exit(130) from None

    console = plain_console(sys.stderr if as_json else sys.stdout)
    console.print(f"\n{request.table.title} ({result.source})\n", terminal_table(reproduction_sheet(result.rows)))
    lines = ["Test scores, mean ± sd over seeds."]
    if any(row.mean_of_hs for row in result.rows):
        lines.append("H is that of the mean Base and New. PRE's average H is the mean of Hs.")
    if not result.comparable:
        lines.append("NOT COMPARABLE with the published figures.")
    store = f" --tracking-uri {quoted(result.tracking_uri)}" if tracking_uri else ""
    report = f"For CSV, Markdown and LaTeX: pretune report {quoted(result.out)}{store}"
    console.print("", *map(printable, [*lines, *result.remarks, "", report]), sep="\n", soft_wrap=True)
    if as_json:
        print(json.dumps(asdict(result), indent=2))
    if result.finished and not any(row.runs for row in result.rows if row.params["method"] != "zeroshot"):
        print(f"Error: no run completed. Tracebacks, if any, are in {result.out}/ray.log", file=sys.stderr)
        raise typer.Exit(1)
