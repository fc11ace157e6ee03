"""`pretune export`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from pretune.cli import flags
from pretune.cli.quoting import quoted
from pretune.report.cells import all_class_text, score_text
from pretune.runs.naming import settings_text


def export(
    folder: Annotated[Path, Argument(metavar="DIR", help="A search's output folder.")],
    out: Annotated[Path | None, Option(metavar="FOLDER", help="Where to write. By default DIR/export.")] = None,
    refit: Annotated[bool, Option("--refit", help="Train the winner again, on all the classes.")] = False,
    bundle: Annotated[bool, Option("--bundle", help="Put the backbone in the model, to serve it offline.")] = False,
    onnx: Annotated[bool, Option("--onnx", help="Also write an ONNX model, which runs without torch.")] = False,
    false_alarms: flags.FalseAlarmsFlag = None,
    data: Annotated[
        str | None, Option(metavar="D", help="The search's images, if they have moved. Of several data sets, a name.")
    ] = None,
    backbone: flags.MovedBackboneFlag = None,
    device: flags.DeviceFlag = None,
    as_json: flags.JsonFlag = False,
) -> None:
    """Export a search's winner: its prompt, a file for train, and an MLflow model."""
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
    print(f"Config:     {result.config}{'' if result.repeats else ' (on another training seed)'}")
    print(f"Model:      {result.model} ({'with' if result.bundled else 'without'} its backbone)")
    if result.merged:
        print(f"Merged:     {result.merged} (the backbone with the tuned weights in it)")
    if not balanced:
        print("The prompt was trained on the base classes alone. --refit trains it on all.")
    if result.onnx:
        print(f"Run the ONNX model: python {quoted(str(Path(result.onnx, 'classify.py')))} IMAGES")
    print(f"Serve it: mlflow models serve -m {quoted(result.model)} --env-manager local")
