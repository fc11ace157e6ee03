"""A prompt as one ONNX model, from pixels to probabilities, with all that the text side gives folded in."""

import io
import json
import logging
import math
import re
import warnings
from collections.abc import Iterable, Mapping
from contextlib import redirect_stderr
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from importlib.util import find_spec
from itertools import chain
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional

from pretune.backbone.compute import CPU, Compute
from pretune.backbone.image_tower import ImageTower, Preprocess
from pretune.backbone.loading import Backbone, ImageEncoder
from pretune.backbone.names import INT8
from pretune.backbone.transformer import Changes
from pretune.errors import InputError, cause_of
from pretune.features.images import Images, ImageTowers
from pretune.features.reader import BATCH
from pretune.inference.classifier import candidate_names
from pretune.model.ensemble import Ensemble
from pretune.model.prompt import Prompt
from pretune.model.scorer import Scorer
from pretune.parts.core.arguments import Scored, Towers
from pretune.parts.core.part import Part, Parts
from pretune.parts.core.registry import Registry

ONNX_FOLDER = "onnx"
_MODEL_FILE, _ABOUT_FILE, _SCRIPT_FILE = "model.onnx", "model.json", "classify.py"
_FORMAT_VERSION = 2
_OWN_IMPORT = re.compile(r"(?m)^from pretune\.([\w.]+) import .*\n")
# Of any probability, and in int8 of an image's furthest one on average.
_TOLERANCE, _INT8_TOLERANCE = 1e-3, 0.1


@dataclass(frozen=True)
class OnnxCheck:
    """An ONNX model beside the prompt as pretune runs it in float32."""

    precision: str
    """That of its frozen image encoders' products: `int8` or `float32`."""
    bytes: int
    """The size of the model."""
    images: int
    """How many of the search's images the two were compared on. If those are gone, it is 0, and noise stood in."""
    same_labels: int
    """How many of those images got the same label from both."""
    largest_difference: float
    """The most by which any probability differed."""


def check_exportable(prompt: Prompt, registry: Registry, precision: str | None = None) -> None:
    if precision not in (None, INT8, "float32"):
        raise InputError(f"--onnx-precision is '{precision}'. Give int8 or float32.")
    for part in chain(*prompt.all_parts_from(registry)):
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
    return None


@dataclass(frozen=True)
class OnnxModel:
    """A prompt and its frozen models, to be written as one."""

    prompt: Prompt
    backbone: Backbone
    further: dict[str, ImageEncoder]
    registry: Registry
    false_alarms: float
    precision: str | None
    """By default it is int8 if the prompt was fitted in that, and if it reads nothing but frozen features."""

    def write(self, folder: Path, images: Iterable[Image.Image]) -> OnnxCheck:
        """The model is tried on onnxruntime, and refused unless it answers as the prompt does."""
        compute, preprocess = self._compute, self._preprocess
        whole = _Whole(self._scorer, self._towers.further, compute, self.prompt, self.false_alarms).eval()
        own = [preprocess(image).transpose(1, 2, 0) for image in images]
        noise = np.random.default_rng(0).integers(0, 256, (3, *preprocess.size[::-1], 3), np.uint8)
        batches = np.array_split(np.stack(own), math.ceil(len(own) / BATCH["cpu"])) if own else [noise]
        expected = np.concatenate([whole.probabilities(self._logits(pixels)) for pixels in batches])
        folder.mkdir()
        try:
            _trace(whole, torch.from_numpy(noise[:2]), folder / _MODEL_FILE)
            actual = _run(folder / _MODEL_FILE, batches)
        except OSError:
            raise
        except Exception as error:  # the exporter passes on whatever a backbone's or a plugin's code raises
            raise _refusal(cause_of(error.__cause__ or error)) from error
        gaps = np.abs(actual - expected).max(axis=1)
        if compute.image_precision and not gaps.mean() <= _INT8_TOLERANCE:
            raise InputError(
                f"In int8, the ONNX model would be off by {gaps.mean():.2g}. Add --onnx-precision float32."
            )
        if not compute.image_precision and not gaps.max() <= _TOLERANCE:
            raise _refusal(f"the model's probabilities would be off by {gaps.max():.2g}")

        size = sum(file.stat().st_size for file in folder.iterdir())
        same = int((actual.argmax(axis=1) == expected.argmax(axis=1))[: len(own)].sum())
        check = OnnxCheck(compute.precisions.image or "", size, len(own), same, round(float(gaps.max()), 4))
        self._describe(folder, check)
        return check

    @cached_property
    def _scorer(self) -> Ensemble:
        widths = {key: each.width for key, each in self.further.items()}
        towers = Towers(self.backbone.text, self.backbone.image, further_widths=widths)
        return Ensemble.of(self.prompt, candidate_names(self.prompt, None), towers, self.registry)

    @property
    def _towers(self) -> ImageTowers:
        return ImageTowers.of(self.backbone.encoder, self.further)

    @property
    def _preprocess(self) -> Preprocess:
        return self.backbone.image.preprocess.with_resize(self.prompt.resize)

    @property
    def _compute(self) -> Compute:
        if (self.precision or self.prompt.precisions.image) != INT8:
            return CPU
        if not self._scorer.needs.passes_image_tower and self.backbone.image.takes_int8:
            return Compute(image_precision=INT8)
        if self.precision:
            raise InputError("int8 needs a plain Vision Transformer that the winner leaves frozen. Use float32.")
        return CPU

    def _logits(self, pixels: np.ndarray) -> Tensor:
        images = Images.of_clips([*pixels.transpose(0, 3, 1, 2)[:, None]], self._scorer.needs, self._towers, CPU)
        return torch.cat([*self._scorer.logits(images)])

    def _describe(self, folder: Path, check: OnnxCheck) -> None:
        preprocess = self._preprocess
        how = {"size": preprocess.size, "fit": preprocess.fit, "interpolation": preprocess.interpolation}
        about = {
            "format_version": _FORMAT_VERSION,
            "labels": candidate_names(self.prompt, None),
            "preprocess": how | asdict(self.prompt.pixels),
            "false_alarms": self.false_alarms if self.prompt.calibration else None,
            "check": asdict(check),
        }
        (folder / _ABOUT_FILE).write_text(json.dumps(about, indent=2) + "\n", encoding="utf-8")
        (folder / _SCRIPT_FILE).write_text(_standing_alone("export.classify", set()), encoding="utf-8")


def _refusal(cause: str) -> InputError:
    return InputError(
        f"The winner cannot be exported to ONNX ({cause}). Export without --onnx, and serve the MLflow model."
    )


def _standing_alone(module: str, included: set[str]) -> str:
    """Return a module's source with pretune's own imports written out, so that it reads images as `predict` does."""
    if module in included:
        return ""
    included.add(module)
    source = Path(__file__).parents[1].joinpath(*module.split(".")).with_suffix(".py").read_text("utf-8")
    return _OWN_IMPORT.sub(lambda line: _standing_alone(line[1], included), source) + "\n"


class _Frozen(nn.Module):
    """From 8-bit pixels to one tower's unit features."""

    def __init__(self, tower: ImageTower, compute: Compute) -> None:
        super().__init__()
        self._preprocess = tower.preprocess
        self._features = tower.layers_for(compute).features if tower.precision_under(compute) == INT8 else tower.module

    def forward(self, pixels: Tensor) -> Tensor:
        return functional.normalize(self._features(self._preprocess.normalise(pixels)), dim=-1)


class _Whole(nn.Module):
    """From 8-bit RGB pixels, [images, height, width, 3], to probabilities and, for a classifier, `unknown`."""

    def __init__(
        self, scorer: Ensemble, further: Mapping[str, ImageTower], compute: Compute, prompt: Prompt, false_alarms: float
    ) -> None:
        super().__init__()
        tower = scorer.members[0].towers.image
        assert tower
        self._scorer, self._tower, self.module = scorer, tower, tower.module
        self._frozen = _Frozen(tower, compute)
        self._keys, self._further = [*further], nn.ModuleList(_Frozen(each, compute) for each in further.values())
        with torch.no_grad():  # all that the text side gives must be there before the tracing
            self._apart = [(each, each.shared_text, each.parts.changes("image")) for each in scorer.apart]
            self._reads_features = scorer.folded is not None or scorer.needs.features
        self._transformer = tower.transformer(CPU) if any(changes for *_, changes in self._apart) else None
        self.calibration = calibration = prompt.calibration
        self._temperature = calibration.temperature.item() if calibration else 1.0
        self._threshold = calibration.threshold(false_alarms) if calibration else 0.0

    def forward(self, pixels: Tensor) -> tuple[Tensor, ...]:
        pixels = pixels.permute(0, 3, 1, 2)
        frozen = self._frozen(pixels) if self._reads_features else None
        further = {key: each(pixels) for key, each in zip(self._keys, self._further, strict=True)}
        own = [replace(self._scored(*each, pixels, frozen), further=further) for each in self._apart]
        scored = self._scorer.joined(own, frozen)
        probabilities = self.probabilities(scored.logits)
        if self.calibration is None:
            return (probabilities,)
        return probabilities, self.calibration.nearness(scored.image) < self._threshold

    def _scored(
        self, member: Scorer, text: Tensor, changes: Changes | None, pixels: Tensor, frozen: Tensor | None
    ) -> Scored:
        is_own = member.needs.passes_image_tower
        image, *others = self._readings(pixels, changes, member.vectors.vision) if is_own else [frozen]
        assert image is not None
        return member.scored_output(member.output(member.adapted(image), text, next(iter(others), None)), frozen)

    def probabilities(self, logits: Tensor) -> Tensor:
        return (logits / self._temperature).softmax(dim=1)

    def _readings(self, pixels: Tensor, changes: Changes | None, prompts: Tensor | None) -> list[Tensor]:
        pixels, transformer = self._tower.preprocess.normalise(pixels), self._transformer
        if transformer and changes:
            raw = transformer.encode(transformer.embed(pixels), 0, changes, prompts).unbind(1)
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


def _run(file: Path, batches: list[np.ndarray]) -> np.ndarray:
    import onnxruntime

    session = onnxruntime.InferenceSession(str(file))
    return np.concatenate([session.run(None, {"pixels": pixels})[0] for pixels in batches])
