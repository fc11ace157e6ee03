"""`pretune report`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from pretune.cli import flags
from pretune.paths import user_path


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

    Its tables are also written as CSV, Markdown and LaTeX, and all the files are logged to MLflow.

    \b
    Example:
      pretune report runs/my_search
    """
    from pretune.decision.search import Search

    search = Search.open(user_path(folder))
    from pretune.cli.display import display
    from pretune.report.page.tracking import log_report
    from pretune.report.page.writing import write_report

    with display([]) as observer:
        files = write_report(search, user_path(out) if out else None, observer, data or (), backbone)
        run_id = log_report(search, files, tracking_uri, observer, upload_images=upload_images)
    print(f"Report: {files[0]}")
    if files[1:]:
        print("Its tables are beside it, as CSV, Markdown and LaTeX.")
    if run_id:
        print(f"Logged to the MLflow run {run_id}, under report/.")
