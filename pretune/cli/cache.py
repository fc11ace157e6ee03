"""`pretune cache`."""

import json
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Option

from pretune.cli import flags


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
    from pretune.report.tables import table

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
