"""The commands that use or move a prompt: `predict`, `evaluate`, `explain`, `export` and `import`."""

import json
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from pretune.backbone.names import DEFAULT_BACKBONE
from pretune.cli import flags
from pretune.cli.flags import quoted
from pretune.errors import InputError, some
from pretune.formatting import all_class_text, score_text
from pretune.importing.request import KEYS, METHODS, read_request
from pretune.inference.predictions import EVALUATION_KEYS, evaluation_definition
from pretune.inference.sorting import DOUBTFUL, UNKNOWN, USUAL_CONFIDENCE, Sorter
from pretune.paths import user_path
from pretune.results import PROMPT_FILE
from pretune.store.run import settings_text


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
    sort_into: Annotated[
        Path | None,
        Option(
            metavar="DIR",
            help=f"Copy each image into DIR/CLASS. Unknown images go into DIR/{UNKNOWN}, and doubtful ones into "
            f"DIR/{DOUBTFUL}/CLASS. No file is overwritten, and an image that DIR already has is left alone. "
            "By default nothing is written.",
        ),
    ] = None,
    link: Annotated[
        bool, Option("--link", help="With --sort-into, make symbolic links. By default the images are copied.")
    ] = False,
    min_confidence: Annotated[
        float | None,
        Option(
            metavar="SHARE",
            help=f"With --sort-into, an image is doubtful below this confidence. By default it is {USUAL_CONFIDENCE}.",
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
      pretune predict my_classifier photos --sort-into sorted
      pretune predict runs/my_search one.jpg two.jpg --classes 'cat,dog,"seal, harbour"'
    """
    forms = [flag for flag, given in (("--csv", as_csv), ("--json", as_json), ("--jsonl", as_lines)) if given]
    if forms[1:]:
        raise InputError(f"{forms[0]} and {forms[1]} are two forms of the same result. Give one of them.")
    if not sort_into and (link or min_confidence is not None):
        raise InputError("--link and --min-confidence say how to sort. Add --sort-into DIR, or leave them out.")
    from pretune.backbone.compute import compute_on
    from pretune.cli.display import display, plain_console
    from pretune.inference.classifier import Classifier, candidate_names
    from pretune.inference.inputs import UnlabelledImages
    from pretune.inference.locating import load_saved
    from pretune.inference.predictions import PredictOptions, false_alarm_rate
    from pretune.report.terminal import prediction_table, sorting_summary, write_csv, write_json, write_json_lines

    notes: list[str] = []
    saved, registry = load_saved(prompt, notes.append), flags.registry_with(plugins)
    sentences = flags.descriptions_in(descriptions)
    options = PredictOptions(
        candidate_names(saved, flags.class_list(classes)), top, false_alarm_rate(false_alarms, saved)
    )
    least = USUAL_CONFIDENCE if min_confidence is None else min_confidence
    sorter = (
        Sorter(user_path(sort_into), options.names, least, links=link, sources=map(user_path, images))
        if sort_into
        else None
    )
    with display(notes, redraws=not (forms and sys.stdout.isatty())) as observer:
        compute = compute_on(device, observer.note)
        found = UnlabelledImages(images, observer, skip_broken=skip_broken)
        classifier = Classifier(saved, backbone, observer, compute, registry, sentences, quick=True)
        if untrained := [name for name in options.names if classifier.trained_on(name) is False]:
            observer.note(f"The prompt was never trained on {some(untrained, 10)}.")
        rows = classifier.predict_files(found.batches(classifier.files_at_once), options)
        rows = sorter.passing(rows) if sorter else rows
        if as_csv:
            write_csv(rows, options, sys.stdout, is_calibrated=bool(saved.calibration))
        elif forms:
            (write_json if as_json else write_json_lines)(rows, sys.stdout)
        shown = [] if forms else [*prediction_table(rows, min(top or 2, len(options.names)), untrained)]
    if sorter:
        plain_console(sys.stderr if forms else sys.stdout).print(*sorting_summary(sorter, str(sort_into)), sep="")
    elif shown:
        plain_console(sys.stdout).print(*shown, sep="")


def evaluate(
    prompt: flags.PromptArgument,
    data: Annotated[str, Option(metavar="D", help=flags.DATA_HELP)],
    all_images: flags.AllImagesFlag = False,
    descriptions: flags.DescriptionsFlag = None,
    backbone: flags.MovedBackboneFlag = None,
    device: flags.DeviceFlag = None,
    plugins: flags.PluginFlag = None,
    assignments: Annotated[
        list[str] | None, Option("--set", metavar="KEY=VALUE", help=flags.set_help(EVALUATION_KEYS))
    ] = None,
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
    from pretune.inference.locating import held_out_answers, load_saved
    from pretune.report.usage import assessment_summary

    notes: list[str] = []
    saved, registry = load_saved(prompt, notes.append), flags.registry_with(plugins)
    sentences = flags.descriptions_in(descriptions)
    with display(notes) as observer:
        compute = compute_on(device, observer.note)
        selection = select_test_images(saved, definition, observer, all_images=all_images)
        classifier = Classifier(saved, backbone, observer, compute, registry, sentences)
        result = assess(classifier, selection, None if all_images else held_out_answers(prompt))
    if as_json:
        print(json.dumps(asdict(result)))
    else:
        console = plain_console(sys.stdout)
        console.print(*assessment_summary(result, console.width), sep="")


def explain(
    prompt: flags.PromptArgument,
    top: Annotated[int, Option(metavar="N", min=1, help="The number of words to print for each vector.")] = 5,
    backbone: flags.MovedBackboneFlag = None,
    as_json: flags.JsonFlag = False,
) -> None:
    """Print the words nearest to each of a prompt's learned vectors.

    \b
    Example:
      pretune explain runs/my_search --top 3
    """
    from pretune.cli.display import display, plain_console
    from pretune.inference.classifier import matching_backbone
    from pretune.inference.loaded import nearest_words
    from pretune.inference.locating import load_saved
    from pretune.report.usage import word_table

    saved = load_saved(prompt)
    member = saved.with_vectors
    with display([]) as observer:
        if saved.members[1:]:
            observer.note(f"This is an ensemble of {len(saved.members)} members, and only one of them is shown.")
        vectors = nearest_words(member.tensors["context"], matching_backbone(saved, backbone, observer).text, top)
    if as_json:
        print(json.dumps([[asdict(word) for word in words] for words in vectors], indent=2))
    elif vectors:
        plain_console(sys.stdout).print(word_table(vectors))
    else:
        print(f"This prompt has no learned vectors. It is the template '{member.params['template']}'.")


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
    row: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="A row of the search's table to export, which then goes under DIR/cells. By default the winner is "
            "exported.",
        ),
    ] = None,
    seed: Annotated[
        int | None, Option(metavar="N", help="The seed of that row's run. By default it is the first.")
    ] = None,
    shots: Annotated[
        str | None, Option(metavar="N", help="The shots of that row's run. By default there must be only one number.")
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
    onnx_precision: Annotated[
        str | None,
        Option(
            metavar="P",
            help="The precision of the ONNX model's frozen image encoders: int8, which is a quarter of the size, or "
            "float32. By default it is int8 if the winner was fitted in that.",
        ),
    ] = None,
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
    """Export a search's winner, or any cell of its table, ready to use or to serve.

    This writes the winner's prompt, a configuration file for 'pretune train', and an MLflow model.

    \b
    Examples:
      pretune export runs/my_search --refit --bundle
      pretune export runs/my_table --row CoOp --data eurosat --seed 2
      pretune export runs/my_classifier --onnx --false-alarms 0.01
    """
    from rich.filesize import decimal

    from pretune.cli.display import display
    from pretune.export import driver
    from pretune.export.configuration import Pick

    with display([]) as observer:
        result = driver.export(
            folder,
            observer,
            out=out,
            refit=refit,
            bundle=bundle,
            onnx=onnx,
            onnx_precision=onnx_precision,
            false_alarms=false_alarms,
            data=data,
            backbone=backbone,
            device=device,
            pick=Pick(row, seed, shots),
        )
    if as_json:
        print(json.dumps(asdict(result), indent=2))
        return
    balanced = result.balanced
    heading = "Row:" if row else "Winner:"
    print(f"{heading:12}{result.winner}{', refitted on all the classes' if result.refitted else ''}")
    if is_single := result.members == 1:
        print(f"Settings:   {settings_text(result.params, result.params)}")
    print(f"Validation: {all_class_text(result.val.base, balanced.val) if balanced else score_text(result.val)}")
    print(f"Test:       {all_class_text(result.test.base, balanced.test) if balanced else score_text(result.test)}")
    print(f"Prompt:     {result.prompt}")
    remark = " (training it gives a similar prompt)" if is_single else " (with one for each other member beside it)"
    print(f"Config:     {result.config}{'' if result.repeats else remark}")
    print(f"Model:      {result.model} (for MLflow, {'with' if result.bundled else 'without'} its backbone)")
    if check := result.onnx_check:
        labels = f"the prompt's label for {check.same_labels} of {check.images} images, " * bool(check.images)
        agreement = f"{labels}probabilities within {check.largest_difference:g}"
        print(f"ONNX:       {result.onnx} ({check.precision}, {decimal(check.bytes)}; {agreement})")
    if result.merged:
        print(f"Merged:     {result.merged} (the backbone with the tuned weights in it)")
    if not balanced:
        print("The prompt was trained on the base classes alone. --refit trains it on all.")
    if result.onnx:
        print(f"Run the ONNX model: python {quoted(str(Path(result.onnx, 'classify.py')))} IMAGES")
    print(f"Serve it: mlflow models serve -m {quoted(result.model)} --env-manager local")


def import_checkpoint(
    checkpoint: Annotated[
        str,
        Argument(
            metavar="CHECKPOINT",
            help="A model.pth.tar-N or model-best.pth.tar, the folder whose text file 'checkpoint' names one, or "
            "the parent of that folder.",
        ),
    ],
    out: Annotated[
        str, Option(metavar="FILE", help="The prompt file to write. An existing file is never overwritten.")
    ] = PROMPT_FILE,
    backbone: Annotated[
        str,
        Option(
            metavar="B",
            help="The model that the checkpoint was trained on. It is refused unless its token embeddings are those "
            "in the checkpoint.",
        ),
    ] = DEFAULT_BACKBONE,
    method: Annotated[
        str | None,
        Option(
            metavar="M",
            help=f"One of {', '.join(METHODS)}. By default the checkpoint's keys decide. "
            "Give it for ProGrad, whose keys are those of CoOp, and always for PRE.",
        ),
    ] = None,
    data: Annotated[
        str | None,
        Option(
            metavar="D",
            help="The data that the checkpoint was trained on. Its class names are stored, the first half of them "
            "as the base classes. By default no names are stored.",
        ),
    ] = None,
    classes: Annotated[
        list[str] | None,
        Option(
            metavar="A,B,C",
            help="The class names that the checkpoint was trained on, which are all stored as base classes. Put a "
            "name with a comma in double quotes. By default no names are stored.",
        ),
    ] = None,
    assignments: Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help=flags.set_help(KEYS))] = None,
    as_json: flags.JsonFlag = False,
) -> None:
    """Turn a checkpoint of CoOp or a related method into a prompt.

    A checkpoint does not record its backbone, its class position or PRE's residual flag. What the import assumed is
    printed on standard error. A wrong class_position or residual cannot be detected, and gives other predictions.

    With --set, class_position is end by default, and may be middle or front for CoOp, ProGrad, KgCoOp and PRE. The key
    residual is for PRE only, is true by default, and says whether the context was added to the encoder's output. The
    key init is the phrase that the context started from, and is by default read from the checkpoint. The other keys say
    how to read --data.

    Without --data or --classes, the prompt holds no class names. Then predict needs --classes and cannot tell which
    classes were trained on, and evaluate counts every class as new unless you set base_classes. If the base names that
    you give differ from those that the checkpoint was trained on, a note says so.

    \b
    Examples:
      pretune import output/eurosat/seed1 --data eurosat --out maple.safetensors
      pretune import model.pth.tar-50 --backbone RN50:openai --classes cat,dog --set class_position=middle
    """
    names = flags.class_list(classes)
    request = read_request(flags.overrides(assignments), backbone=backbone, method=method, data=data, names=names)
    from pretune.cli.display import display
    from pretune.importing.conversion import import_prompt
    from pretune.store.run import settings_text

    with display([]) as observer:
        result = import_prompt(checkpoint, out, request, observer)
    if as_json:
        print(json.dumps(asdict(result)))
    else:
        print(f"Checkpoint: {result.checkpoint}" + (f" (epoch {result.epoch})" if result.epoch else ""))
        print(f"Backbone:   {result.backbone}")
        print(f"Settings:   {settings_text(result.params, result.params)}")
        print(f"Classes:    {len(result.classes['base'])} base, {len(result.classes['new'])} new")
        print(f"Prompt:     {result.prompt}")
