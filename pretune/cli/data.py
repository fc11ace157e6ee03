"""`pretune data`."""

import json
import sys
from typing import Annotated

from typer import Argument, Exit, Option

from pretune.cli import flags
from pretune.config.request import load_definition
from pretune.data.benchmarks import BENCHMARKS
from pretune.errors import InputError, suggest


def data(
    source: Annotated[str, Argument(metavar="D", help=flags.DATA_HELP)],
    download: Annotated[
        bool,
        Option(
            "--download",
            help="Download the files that a benchmark lacks, into $PRETUNE_DATA. By default nothing is downloaded.",
        ),
    ] = False,
    space: Annotated[
        str | None,
        Option(
            metavar="FILE",
            help="Read and draw the data with the settings of this search file. By default no file is read.",
        ),
    ] = None,
    backbone: Annotated[
        str | None,
        Option(
            metavar="B",
            help="Load this model, to check that it can read the class names. By default none is loaded, unless the "
            "search file names one.",
        ),
    ] = None,
    assignments: flags.SetFlag = None,
    as_json: flags.JsonFlag = False,
) -> None:
    """Show the classes, splits and problems of some data.

    It also shows how many images of each class a search would draw. It exits with 2 if it finds errors.

    \b
    Examples:
      pretune data photos
      pretune data labels.csv --set columns.path=file --set columns.label=species
      pretune data photos --set layout=classes
      pretune data eurosat --download
    """
    if download and source not in BENCHMARKS:
        raise InputError(f"--download takes a benchmark's name, and '{source}' is none. {suggest(source, BENCHMARKS)}")
    definition = load_definition(space, flags.overrides(assignments, data=source, backbone=backbone))
    from pretune.cli.display import display, plain_console, transfers
    from pretune.report.overview import overview, overview_document
    from pretune.search.selecting import check_data

    if download:
        from pretune.data.benchmarks.download import download_benchmark

        with transfers() as progress:
            download_benchmark(BENCHMARKS[source], progress)
    with display(definition.notes) as observer:
        check = check_data(definition, observer)
    if as_json:
        print(json.dumps(overview_document(check), indent=2))
    else:
        plain_console(sys.stdout).print(*overview(check), sep="")
    if check.errors:
        raise Exit(2)
