"""`pretune export`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from pretune.cli import flags
from pretune.cli.quoting import quoted
from pretune.report.cells import all_class_text, score_text
from pretune.store.run import settings_text


def export(
    folder: Annotated[Path, Argument(metavar="DIR", help="A search's output folder.")],
    out: Annotated[
        Path | None,
        Option(
            metavar="FOLDER",
            help="The folder to write to. By default it is DIR/export, or DIR/export/NAME for one of several data "
            "sets.",
        ),
    ] = None,
    refit: Annotated[
        bool,
        Option(
            "--refit",
            help="Train the winning configuration again with base_classes: all, on the winner's draw of shots. This "
            "does nothing if the search already trained on all the classes. By default the winner's prompt is "
            "exported as it is.",
        ),
    ] = False,
    bundle: Annotated[
        bool,
        Option(
            "--bundle",
            help="Put the backbone's weights in the MLflow model, so that it can be served offline. By default the "
            "model loads the backbone by its name.",
        ),
    ] = False,
    onnx: Annotated[
        bool,
        Option(
            "--onnx",
            help="Also write an ONNX model, which runs without torch. The rate of --false-alarms is built into it. "
            "By default none is written.",
        ),
    ] = False,
    false_alarms: flags.FalseAlarmsFlag = None,
    data: Annotated[
        str | None,
        Option(
            metavar="D",
            help="Where the search's images are, if they have moved. Other images are refused. If the search had "
            "several data sets, give the name of the one to export. By default the images are sought where the "
            "search found them.",
        ),
    ] = None,
    backbone: flags.MovedBackboneFlag = None,
    device: flags.DeviceFlag = None,
    as_json: flags.JsonFlag = False,
) -> None:
    """Export a search's winner, ready to use or to serve.

    This writes the winner's prompt, a configuration file for 'pretune train', and an MLflow model.

    \b
    Examples:
      pretune export runs/my_search --refit --bundle
      pretune export runs/my_classifier --onnx --false-alarms 0.01
    """
    from pretune.cli.display import display
    from pretune.export import driver

    with display([]) as observer:
        result = driver.export(
            folder,
            observer,
            out=out,
            refit=refit,
            bundle=bundle,
            onnx=onnx,
            false_alarms=false_alarms,
            data=data,
            backbone=backbone,
            device=device,
        )
    if as_json:
        print(json.dumps(asdict(result), indent=2))
        return
    balanced = result.balanced
    print(f"Winner:     {result.winner}{', refitted on all the classes' if result.refitted else ''}")
    print(f"Settings:   {settings_text(result.params, result.params)}")
    print(f"Validation: {all_class_text(result.val.base, balanced.val) if balanced else score_text(result.val)}")
    print(f"Test:       {all_class_text(result.test.base, balanced.test) if balanced else score_text(result.test)}")
    print(f"Prompt:     {result.prompt}")
    print(f"Config:     {result.config}{'' if result.repeats else ' (training it gives a similar prompt)'}")
    print(f"Model:      {result.model} (for MLflow, {'with' if result.bundled else 'without'} its backbone)")
    if result.merged:
        print(f"Merged:     {result.merged} (the backbone with the tuned weights in it)")
    if not balanced:
        print("The prompt was trained on the base classes alone. --refit trains it on all.")
    if result.onnx:
        print(f"Run the ONNX model: python {quoted(str(Path(result.onnx, 'classify.py')))} IMAGES")
    print(f"Serve it: mlflow models serve -m {quoted(result.model)} --env-manager local")
