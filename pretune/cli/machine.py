"""The commands about what this machine has: `data`, `fetch`, `cache` and `selftest`."""

import json
import sys
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Exit, Option

from pretune.backbone.names import BACKBONE_NAME, DEFAULT_BACKBONE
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
    from pretune.report.terminal import overview, overview_document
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


def fetch(
    backbone: Annotated[
        str | None,
        Argument(metavar="[B]", help=f"The backbone: {BACKBONE_NAME}. By default it is {DEFAULT_BACKBONE}."),
    ] = None,
    space: Annotated[
        str | None,
        Option(metavar="FILE", help="Download this search file's backbones and encoders. By default it is classifier."),
    ] = None,
    assignments: flags.SetFlag = None,
) -> None:
    """Download models and check them, for machines without a network.

    They go into Hugging Face's cache, in the folder that the variable HF_HOME names.

    \b
    Examples:
      pretune fetch
      pretune fetch hf-hub:google/siglip-base-patch16-224
      pretune fetch --set encoders=facebook/dinov2-small
    """
    definition = load_definition(space or "classifier", flags.overrides(assignments, backbone=backbone))
    from huggingface_hub.constants import HF_HOME

    from pretune.backbone.encoders import load_encoder
    from pretune.backbone.loading import load_backbone

    for load, names in ((load_backbone, definition.backbones), (load_encoder, definition.settings.encoders or [])):
        for name in names:
            load(name)
            print(f"{name} is ready.")
    print(f"Without a network, set HF_HUB_OFFLINE=1, and HF_HOME to {HF_HOME} or a copy of it.")


def cache(
    clear: Annotated[
        bool,
        Option(
            "--clear",
            help="Delete the cached files, unless a running pretune is using them. By default they are only listed.",
        ),
    ] = False,
    as_json: flags.JsonFlag = False,
) -> None:
    """Show or clear the cache.

    It holds image features, pixels and hidden states. Set the variable PRETUNE_CACHE to keep it in another folder.

    \b
    Examples:
      pretune cache
      pretune cache --clear
    """
    from rich.filesize import decimal

    from pretune import cache
    from pretune.cli.display import plain_console
    from pretune.report.sheets import table

    files = cache.cache_files()
    spared = cache.clear(files) if clear else []
    for path in spared:
        print(f"Note: {path} stays, since pretune cannot tell that it wrote it.", file=sys.stderr)
    files = [file for file in files if Path(file.path) not in spared]
    if as_json:
        print(json.dumps([asdict(file) for file in files], indent=2))
        return
    if files and not clear:
        rows = [[Path(file.path).name, file.holds, f"{file.entries or 0:,}", decimal(file.bytes)] for file in files]
        plain_console(sys.stdout).print(table(["File", "Holds", ">Entries", ">Size"], rows))
    size = decimal(sum(file.bytes for file in files))
    print(f"Cleared {size} from {cache.cache_folder()}" if clear else f"\n{size} in {cache.cache_folder()}")


def selftest(device: flags.DeviceFlag = None) -> None:
    """Check a GPU against the CPU, and time it.

    It uses random weights, so nothing is downloaded. It prints a table that you can paste into a report.

    \b
    Example:
      pretune selftest --device cuda
    """
    from pretune.backbone.compute import compute_on
    from pretune.selftest import run_selftest

    compute = compute_on(device, partial(print, "Note:", file=sys.stderr))
    if compute.device == "cpu" and not compute.has_mac_gpu:
        print("Note: There is no GPU to check, so the CPU is held against itself.", file=sys.stderr)
    if not run_selftest(compute, partial(print, flush=True)):
        raise typer.Exit(1)
