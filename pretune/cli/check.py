"""`pretune check`."""

import json
import sys
from dataclasses import asdict
from typing import Annotated

import yaml
from typer import Argument, Option

from pretune.cli import flags
from pretune.cli.reference.explanation import explain_key
from pretune.config.request import load_definition
from pretune.data.benchmarks import BENCHMARKS
from pretune.data.sources import find_source
from pretune.errors import InputError


def check(
    key: Annotated[
        str | None,
        Argument(metavar="[KEY]", help="A setting or a parameter to explain. By default the search is checked."),
    ] = None,
    space: Annotated[
        str | None,
        Option(metavar="FILE", help=f"{flags.SPACE_HELP} By default it is the search that --out holds."),
    ] = None,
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
    """Check a search, or explain a setting or a parameter.

    Without a KEY, this reports every problem with a search. If there is none, it prints the search as a search file
    with every setting spelled out. It runs the search's plugins, trains nothing, and contacts no server.

    With a KEY, it says what that key means, its values and default, when it applies, which methods change it, and how
    to set it. Add --space to see its value in that search, or to ask about a parameter of that search's plugins.

    \b
    Examples:
      pretune check --space encoders --set lr=0.01
      pretune check lr
      pretune check bottleneck --space encoders
    """
    overrides = flags.overrides(assignments, data=data, backbone=backbone, device=device, trials=trials)
    if key is not None:
        if out or address:
            raise InputError("--out and --address are no part of any key's value. Leave them out, or leave out KEY.")
        found = explain_key(key, load_definition(space, overrides, here=False) if space or overrides else None)
        print(json.dumps([*map(asdict, found)], indent=2) if as_json else "\n\n".join(map(str, found)))
        return
    if space is None and out is None:
        raise InputError("Give a search to check, as in --space encoders, or a key to explain, as in: pretune check lr")
    from pretune.search.resolving import resolve

    definition, out = resolve(space, overrides, out, in_storage=False)
    flags.check_places(out, address, tracking_uri)
    notes = list(definition.notes)
    for benchmark in filter(BENCHMARKS.__contains__, definition.settings.sources):
        try:
            find_source(benchmark)
        except InputError as error:
            notes.append(str(error))
    if as_json:
        print(json.dumps(definition.as_document(), indent=2))
    else:
        print(
            yaml.safe_dump(definition.as_document(), sort_keys=False, default_flow_style=None, allow_unicode=True),
            end="",
        )
    for note in notes:
        print(f"Note: {note}", file=sys.stderr)
    print(f"Valid. The results would go to {out}", file=sys.stderr)
