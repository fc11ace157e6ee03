"""`pretune evaluate`."""

import json
import sys
from dataclasses import asdict
from typing import Annotated

from typer import Option

from pretune.cli import flags
from pretune.inference.settings import KEYS, evaluation_definition


def evaluate(
    prompt: flags.PromptArgument,
    data: Annotated[str, Option(metavar="D", help=flags.DATA_HELP)],
    all_images: flags.AllImagesFlag = False,
    descriptions: flags.DescriptionsFlag = None,
    backbone: flags.MovedBackboneFlag = None,
    device: flags.DeviceFlag = None,
    plugins: flags.PluginFlag = None,
    assignments: Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help=flags.set_help(KEYS))] = None,
    as_json: flags.JsonFlag = False,
) -> None:
    """Score a prompt on labelled images.

    They may be its own test split, another data set, or the same classes in another style. Classes keep the names and
    the half, base or new, that they have in the prompt, unless --set says otherwise.

    \b
    Examples:
      pretune evaluate runs/my_search --data photos
      pretune evaluate runs/my_search --data sketches --all-images
    """
    definition = evaluation_definition(data, flags.overrides(assignments))
    from pretune.backbone.compute import compute_on
    from pretune.cli.display import display, plain_console
    from pretune.inference.assessment import assess, select_test_images
    from pretune.inference.classifier import Classifier
    from pretune.inference.locating import load_saved
    from pretune.report.usage import assessment_summary

    notes: list[str] = []
    saved, registry = load_saved(prompt, notes.append), flags.registry_with(plugins)
    sentences = flags.descriptions_in(descriptions)
    with display(notes) as observer:
        compute = compute_on(device, observer.note)
        selection = select_test_images(saved, definition, observer, all_images=all_images)
        result = assess(Classifier(saved, backbone, observer, compute, registry, sentences), selection)
    if as_json:
        print(json.dumps(asdict(result)))
    else:
        console = plain_console(sys.stdout)
        console.print(*assessment_summary(result, console.width), sep="")
