"""`pretune compare`."""

import json
import sys
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from pretune.cli import flags
from pretune.errors import InputError
from pretune.inference.settings import KEYS, evaluation_definition

if TYPE_CHECKING:
    from pretune.comparing.scoring import TestData
    from pretune.observer import Observer

_SIDE = "The first side: a search's folder, which stands for its winner, a run's folder, or a prompt file."


def compare(
    first: Annotated[str, Argument(metavar="A", help=_SIDE)],
    second: Annotated[str, Argument(metavar="B", help="The second side, given in any of the same ways.")],
    data: Annotated[
        str | None,
        Option(
            metavar="D",
            help="Labelled images to score both sides on. By default the predictions that the searches stored are "
            "compared. A prompt from train, import or export has none, and needs this flag.",
        ),
    ] = None,
    all_images: flags.AllImagesFlag = False,
    backbones: Annotated[
        list[str] | None,
        Option(
            "--backbone",
            metavar="B",
            help="Where to find the prompts' model, if it has moved. Give it twice if A and B have different "
            "models. By default the recorded names are used.",
        ),
    ] = None,
    device: flags.DeviceFlag = None,
    plugins: flags.PluginFlag = None,
    assignments: Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help=flags.set_help(KEYS))] = None,
    as_json: flags.JsonFlag = False,
) -> None:
    """Compare two searches, runs or prompts on the same images.

    Each difference comes with a 95% interval. The flags --all-images, --backbone, --device, --plugin and --set need
    --data.

    \b
    Examples:
      pretune compare runs/coop runs/pre
      pretune compare runs/pre my_prompt.safetensors --data photos
    """
    scoring = {"all-images": all_images, "backbone": backbones, "device": device, "plugin": plugins, "set": assignments}
    if not data and (idle := [f"--{flag}" for flag, value in scoring.items() if value]):
        raise InputError(f"Without --data no prompt is scored, so there is no use for {', '.join(idle)}. Add --data D.")
    if backbones and len(backbones) > 2:
        raise InputError(f"--backbone was given {len(backbones)} times. Give it once for both, or once for each.")
    overrides = flags.overrides(assignments)
    if others := [key for key in overrides if key.partition(".")[0] not in KEYS]:
        raise InputError(f"compare has no use for {', '.join(others)}. It takes {', '.join(KEYS)}.")
    definition = evaluation_definition(data, overrides) if data else None
    from pretune.cli.display import display, plain_console
    from pretune.comparing import driver
    from pretune.report.compared import comparison_summary

    def test_data(observer: "Observer") -> "TestData":
        from pretune.comparing.scoring import TestData

        assert definition
        return TestData(definition, all_images, flags.registry_with(plugins), device, observer)

    moved = (backbones[0], backbones[-1]) if backbones else (None, None)
    with display([]) as observer:
        result = driver.head_to_head(first, second, observer, test_data if definition else None, moved)
    if as_json:
        print(json.dumps(asdict(result), indent=2))
    else:
        console = plain_console(sys.stdout)
        for part in comparison_summary(result, first, second):
            console.print(part)
