"""The verb that labels images."""

import csv
import json
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from pretune.backbone.names import BACKBONE_NAME, DEFAULT_BACKBONE
from pretune.cli import flags
from pretune.cli.flags import quoted
from pretune.data.labels import spreadsheet_text
from pretune.errors import InputError
from pretune.labelling.suggestion import (
    LABELLING_KEYS,
    MOST_SUGGESTIONS,
    Suggestion,
    checked_count,
    labelling_definition,
)


def label(
    folder: Annotated[
        str,
        Argument(
            metavar="FOLDER",
            help="A folder of images, at any depth. Without --classes it may be labelled data, as --data takes it.",
        ),
    ],
    classes: Annotated[
        list[str] | None,
        Option(
            metavar="A,B,C",
            help="The classes, of which the page can add more. Quote a name with a comma as in CSV. By default they "
            "are those that have labels.",
        ),
    ] = None,
    labels: Annotated[
        Path | None,
        Option(
            metavar="FILE", help="The CSV file of the labels. By default it is FOLDER-labels.csv, beside the folder."
        ),
    ] = None,
    count: Annotated[
        int | None,
        Option(
            "--next",
            metavar="N",
            help=f"Print the next N images to label as CSV, up to {MOST_SUGGESTIONS:,}. By default the page is served.",
        ),
    ] = None,
    as_json: Annotated[bool, Option("--json", help="With --next, print JSON. By default it prints CSV.")] = False,
    port: Annotated[
        int | None,
        Option(min=1, max=65535, help="The port to serve on. By default it is 5050, or any free one if that is taken."),
    ] = None,
    backbone: Annotated[
        str | None, Option(metavar="B", help=f"The frozen model: {BACKBONE_NAME}. By default it is {DEFAULT_BACKBONE}.")
    ] = None,
    device: flags.DeviceFlag = None,
    assignments: Annotated[
        list[str] | None, Option("--set", metavar="KEY=VALUE", help=flags.set_help(LABELLING_KEYS))
    ] = None,
) -> None:
    """Label the few images of a folder that teach a classifier the most, or review labels that look wrong.

    It serves a page to this machine only, until you press Ctrl-C. The link holds a fresh secret, without which every
    request is refused. Each answer goes at once into a table that --data reads, and the same command goes on from it.
    The images are never moved or changed.

    \b
    Examples:
      pretune label photos --classes cat,dog,fox
      pretune label photos --classes cat,dog,fox --next 24
      pretune label sorted_photos
    """
    if as_json if count is None else port:
        raise InputError("--json belongs to --next, and --port to the page, which --next does not serve. Remove it.")
    wanted = None if count is None else checked_count(count)
    definition = labelling_definition(flags.overrides(assignments, backbone=backbone, device=device))
    from pretune.cli.display import display
    from pretune.labelling.opening import open_session
    from pretune.labelling.page import USUAL_PORT, page_of
    from pretune.loopback import listen, serve_behind_login

    if wanted:
        with display(definition.warnings) as observer:
            session = open_session(folder, flags.class_list(classes), labels, definition, observer)
            suggestions = session.suggestions(wanted, observer)
            observer.note(f"Give them labels in {session.file.path}, and ask again.")
        _print(suggestions, as_json=as_json)
        return
    with listen(port, USUAL_PORT) as listener, display(definition.warnings, redraws=False) as observer:
        session = open_session(folder, flags.class_list(classes), labels, definition, observer)
        try:
            session.encoding.start({*session.answers()}, observer)
            serve_behind_login(page_of(session), listener, lambda link: print(f"Open {link}", flush=True))
        finally:
            session.encoding.stop()
            if session.file.path.exists():
                print(_way_on(session.file.path, folder, session.is_complete()), file=sys.stderr)


def _print(suggestions: list[Suggestion], *, as_json: bool) -> None:
    """The CSV is a table of labels but for its empty column, and holds wherever it is saved."""
    if as_json:
        print(json.dumps([*map(asdict, suggestions)], indent=2))
        return
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(["path", "label", "picked", "guess", "confidence"])
    for each in suggestions:
        writer.writerow([each.path, "", each.picked, spreadsheet_text(each.guess), f"{each.confidence:.4f}"])


def _way_on(labels: Path, folder: str, is_complete: bool) -> str:
    shown = labels.relative_to(Path.cwd()) if labels.is_relative_to(Path.cwd()) else labels
    rest = f" --unlabelled {quoted(folder)}" if Path(folder).is_dir() and not is_complete else ""
    return (
        f"\nThe labels are in {shown}. To make a classifier of them, run:\n"
        f"  pretune search --space classifier --data {quoted(str(shown))}{rest} --out my_classifier"
    )
