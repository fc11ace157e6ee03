"""A prompt as one ONNX model, from pixels to probabilities, with all that the text side gives folded in."""

import io
import json
import logging
import re
import warnings
from contextlib import redirect_stderr
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from pretune.backbone.compute import CPU
from pretune.backbone.loading import Backbone
from pretune.errors import InputError, cause_of
from pretune.features.images import Images
from pretune.inference.classifier import candidate_names
from pretune.model.prompt import Prompt
from pretune.model.scorer import Scorer, final_logits
from pretune.parts.core.arguments import Towers
from pretune.parts.core.part import Part, Parts
from pretune.parts.core.registry import Registry

ONNX_FOLDER = "onnx"
_MODEL_FILE, _ABOUT_FILE, _SCRIPT_FILE = "model.onnx", "model.json", "classify.py"
_FORMAT_VERSION = 2
_OWN_IMPORT = re.compile(r"(?m)^from pretune\.([\w.]+) import .*\n")
_TOLERANCE = 1e-3


def check_exportable(prompt: Prompt, registry: Registry) -> None:
    for part in prompt.parts_from(registry):
        if obstacle := _obstacle(part):
            raise InputError(
                f"The winner cannot be exported to ONNX: its {part.key()} ({part.name}) {obstacle}. "
                "Export without --onnx and serve the MLflow model, or search without that part."
            )
    if not all(map(find_spec, ("onnxscript", "onnxruntime"))):
        raise InputError("--onnx needs two more packages. Run 'pip install onnxscript onnxruntime'.")


def _obstacle(part: Part) -> str | None:
    if Parts([part]).having(Part.fuse):
        return "runs the text tower again for every image, so its class vectors cannot be folded in"
    if part.replacements().pool:
        return "reads all the frames of a video together, and the ONNX model takes single images"
    return "reads a further encoder, and the ONNX model holds only the backbone" if part.needs().encoders else None


def write_onnx(prompt: Prompt, backbone: Backbone, registry: Registry, false_alarms: float, folder: Path) -> None:
    """The model is tried on onnxruntime, and refused unless it answers as the prompt does."""
    names, preprocess = candidate_names(prompt, None), backbone.image.preprocess.with_resize(prompt.resize)
    scorer = prompt.scorer(names, Towers(backbone.text, backbone.image), registry)
    whole = _Whole(scorer, prompt, false_alarms).eval()
    pictures = np.random.default_rng(0).integers(0, 256, (3, *preprocess.size[::-1], 3), np.uint8)
    images = Images.of_clips([*pictures.transpose(0, 3, 1, 2)[:, None]], scorer.needs, backbone.image, CPU)
    expected = whole.probabilities(torch.cat([*scorer.logits(images)]))
    folder.mkdir()
    try:
        _trace(whole, torch.from_numpy(pictures[:2]), folder / _MODEL_FILE)
        _compare(folder / _MODEL_FILE, pictures, expected)
    except OSError:
        raise
    except Exception as error:  # the exporter passes on whatever a backbone's or a plugin's code raises
        raise InputError(
            f"The winner cannot be exported to ONNX ({cause_of(error.__cause__ or error)}). "
            "Export without --onnx, and serve the MLflow model."
        ) from error

    how = {"size": preprocess.size, "fit": preprocess.fit, "interpolation": preprocess.interpolation}
    about = {
        "format_version": _FORMAT_VERSION,
        "labels": names,
        "preprocess": how | asdict(prompt.pixels),
        "false_alarms": false_alarms if prompt.calibration else None,
    }
    (folder / _ABOUT_FILE).write_text(json.dumps(about, indent=2) + "\n", encoding="utf-8")
    (folder / _SCRIPT_FILE).write_text(_standing_alone("export.classify", set()), encoding="utf-8")


def _standing_alone(module: str, included: set[str]) -> str:
    """Return a module's source with pretune's own imports written out, so that it reads images as `predict` does."""
    if module in included:
        return ""
    included.add(module)
    source = Path(__file__).parents[1].joinpath(*module.split(".")).with_suffix(".py").read_text("utf-8")
    return _OWN_IMPORT.sub(lambda line: _standing_alone(line[1], included), source) + "\n"


class _Whole(nn.Module):
    """From 8-bit RGB pixels, [images, height, width, 3], to probabilities and, for a classifier, `unknown`."""

    def __init__(self, scorer: Scorer, prompt: Prompt, false_alarms: float) -> None:
        super().__init__()
        assert scorer.towers.image
        self._scorer, self._tower, self.module = scorer, scorer.towers.image, scorer.towers.image.module
        with torch.no_grad():
            self._text, self._changes = scorer.shared_text, scorer.parts.changes("image")
        self._transformer = self._tower.transformer(CPU) if self._changes else None
        self.calibration = calibration = prompt.calibration
        self._temperature = calibration.temperature.item() if calibration else 1.0
        self._threshold = calibration.threshold(false_alarms) if calibration else 0.0

    def forward(self, pixels: Tensor) -> tuple[Tensor, ...]:
        scorer, normalised = self._scorer, self._tower.preprocess.normalise(pixels.permute(0, 3, 1, 2))
        frozen = functional.normalize(self.module(normalised), dim=-1) if scorer.needs.features else None
        image, *others = self._readings(normalised) if scorer.needs.passes_image_tower else [frozen]
        assert image is not None
        scored = scorer.scored_output(scorer.output(image, self._text, next(iter(others), None)), frozen)
        probabilities = self.probabilities(final_logits(scorer.parts, scored))
        if self.calibration is None:
            return (probabilities,)
        return probabilities, self.calibration.nearness(image) < self._threshold

    def probabilities(self, logits: Tensor) -> Tensor:
        return (logits / self._temperature).softmax(dim=1)

    def _readings(self, pixels: Tensor) -> list[Tensor]:
        prompts, transformer = self._scorer.vectors.vision, self._transformer
        if transformer and self._changes:
            raw = transformer.encode(transformer.embed(pixels), 0, self._changes, prompts).unbind(1)
        else:
            with self._tower.prompted(prompts):
                raw = (self.module(pixels),)
        return [functional.normalize(each, dim=-1) for each in raw]


def _trace(whole: _Whole, pixels: Tensor, file: Path) -> None:
    for name in ("torch.onnx", "onnxscript", "onnx_ir"):
        logging.getLogger(name).setLevel(logging.ERROR)
    outputs = ["probabilities", "unknown"] if whole.calibration else ["probabilities"]
    with (
        redirect_stderr(io.StringIO()),  # where torch prints the whole graph if it fails
        warnings.catch_warnings(action="ignore"),
        torch.no_grad(),
        torch.backends.mkldnn.flags(enabled=False, allow_tf32=None),
    ):
        program = torch.onnx.export(
            whole,
            (pixels,),
            input_names=["pixels"],
            output_names=outputs,
            dynamic_shapes=[{0: torch.export.Dim("images")}],
            verbose=False,
        )
    assert program
    program.save(file)  # as one file, unless it passes ONNX's limit of 2 GB


def _compare(file: Path, pictures: np.ndarray, expected: Tensor) -> None:
    import onnxruntime

    actual = onnxruntime.InferenceSession(str(file)).run(None, {"pixels": pictures})[0]
    if not (gap := np.abs(actual - expected.numpy()).max()) <= _TOLERANCE:
        raise ArithmeticError(f"the model's probabilities would be off by {gap:.2g}")
