"""`pretune predict`."""

import sys
from typing import Annotated

from typer import Argument, Option

from pretune.cli import flags
from pretune.errors import InputError, some


def predict(
    prompt: flags.PromptArgument,
    images: Annotated[
        list[str],
        Argument(
            metavar="IMAGE_OR_FOLDER...",
            help="The images to classify, or folders of them, which are read at any depth.",
        ),
    ],
    classes: Annotated[
        list[str] | None,
        Option(
            metavar="A,B,C",
            help="The class names to choose among, which need not have been trained on. Put a name with a comma in "
            "double quotes. By default they are the prompt's own.",
        ),
    ] = None,
    top: Annotated[
        int | None,
        Option(
            metavar="N",
            help="Give only each image's N likeliest classes. By default the table shows two, and CSV and JSON have "
            "all.",
        ),
    ] = None,
    false_alarms: flags.FalseAlarmsFlag = None,
    descriptions: flags.DescriptionsFlag = None,
    backbone: flags.MovedBackboneFlag = None,
    device: flags.DeviceFlag = None,
    plugins: flags.PluginFlag = None,
    skip_broken: Annotated[
        bool,
        Option("--skip-broken", help="Leave out images that cannot be read. By default such an image is an error."),
    ] = False,
    as_csv: Annotated[
        bool, Option("--csv", help="Print CSV, one row as soon as each image is done. By default a table is printed.")
    ] = False,
    as_lines: Annotated[
        bool,
        Option(
            "--jsonl", help="Print JSON Lines, one line as soon as each image is done. By default a table is printed."
        ),
    ] = False,
    as_json: flags.JsonFlag = False,
) -> None:
    """Classify images with a prompt.

    \b
    Examples:
      pretune predict runs/my_search new_photos --csv
      pretune predict runs/my_search one.jpg two.jpg --classes 'cat,dog,"seal, harbour"'
    """
    forms = [flag for flag, given in (("--csv", as_csv), ("--json", as_json), ("--jsonl", as_lines)) if given]
    if forms[1:]:
        raise InputError(f"{forms[0]} and {forms[1]} are two forms of the same result. Give one of them.")
    from pretune.backbone.compute import compute_on
    from pretune.cli.display import display, plain_console
    from pretune.inference.classifier import Classifier, candidate_names
    from pretune.inference.inputs import UnlabelledImages
    from pretune.inference.locating import load_saved
    from pretune.inference.predictions import PredictOptions, false_alarm_rate
    from pretune.report.predictions import prediction_table, write_csv, write_json, write_json_lines

    notes: list[str] = []
    saved, registry = load_saved(prompt, notes.append), flags.registry_with(plugins)
    sentences = flags.descriptions_in(descriptions)
    options = PredictOptions(
        candidate_names(saved, flags.class_list(classes)), top, false_alarm_rate(false_alarms, saved)
    )
    with display(notes, redraws=not (forms and sys.stdout.isatty())) as observer:
        compute = compute_on(device, observer.note)
        found = UnlabelledImages(images, observer, skip_broken=skip_broken)
        classifier = Classifier(saved, backbone, observer, compute, registry, sentences, quick=True)
        if untrained := [name for name in options.names if classifier.trained_on(name) is False]:
            observer.note(f"The prompt was never trained on {some(untrained, 10)}.")
        rows = classifier.predict_files(found.batches(classifier.files_at_once), options)
        if as_csv:
            write_csv(rows, options, sys.stdout, is_calibrated=bool(saved.calibration))
        elif forms:
            (write_json if as_json else write_json_lines)(rows, sys.stdout)
        shown = [] if forms else [*prediction_table(rows, min(top or 2, len(options.names)), untrained)]
    if shown:
        plain_console(sys.stdout).print(*shown, sep="")
