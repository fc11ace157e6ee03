"""`pretune train`."""

import json
from dataclasses import asdict
from typing import Annotated

from typer import Option

from pretune.cli import flags
from pretune.config.request import load_definition
from pretune.parts.presets import PRESETS
from pretune.report.cells import all_class_text, score_text
from pretune.store.run import settings_text


def train(
    method: Annotated[
        str | None,
        Option(metavar="M", help=f"One of {', '.join(PRESETS)}. By default it is what --config says, or else pre."),
    ] = None,
    config: Annotated[
        str | None,
        Option(
            metavar="FILE",
            help="A search file with one value for each parameter, such as the config.yaml of an export. By default "
            "no file is read.",
        ),
    ] = None,
    data: flags.DataFlag = None,
    backbone: flags.BackboneFlag = None,
    out: flags.OutFlag = None,
    assignments: flags.SetFlag = None,
    device: flags.DeviceFlag = None,
    tracking_uri: flags.TrackingFlag = None,
    as_json: flags.JsonFlag = False,
) -> None:
    """Train one configuration, without a search.

    It needs no Ray, and is logged to MLflow only if you give --tracking-uri.

    \b
    Examples:
      pretune train --method coop --data photos --set epochs=20
      pretune train --config runs/my_search/export/config.yaml
    """
    definition = load_definition(
        config,
        flags.overrides(assignments, method=method, data=data, backbone=backbone, device=device),
        searching=False,
    )
    from pretune.cli.display import display
    from pretune.search import driver

    with display(definition.notes) as observer:
        result = driver.train(definition, out, tracking_uri, observer)
    if as_json:
        print(json.dumps(asdict(result), indent=2))
        return
    print(f"Settings:   {settings_text(result.params, result.params)}")
    if result.chosen:
        print(f"Chosen:     {settings_text(result.params | result.chosen, result.chosen)}")
    print(f"Trained:    {result.trainable_parameters:,} parameters")
    if result.cost:
        print(f"An image:   {result.cost.flops / 1e9:.3g} GFLOPs, {result.cost.milliseconds:.0f} ms")
    balanced = result.balanced
    print(f"Validation: {all_class_text(result.val.base, balanced.val) if balanced else score_text(result.val)}")
    print(f"Test:       {all_class_text(result.test.base, balanced.test) if balanced else score_text(result.test)}")
    print(f"Prompt:     {result.prompt}")
    for remark in result.provenance.remarks() if result.provenance else ():
        print(remark)
