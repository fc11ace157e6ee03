"""Time encoding from files to the cache in each precision, on the real weights, beside ONNX Runtime and open_clip.

python benchmarks/extraction.py FOLDER [--rivals]

FOLDER holds images at any depth. Some of them are also enlarged to 12-megapixel JPEGs, with a sensor's noise. The
rivals get ready tensors. To stand in for a processor with only AVX2, set ONEDNN_MAX_CPU_ISA=AVX2,
ATEN_CPU_CAPABILITY=avx2 and MKL_ENABLE_INSTRUCTIONS=AVX2.
"""

import argparse
import os
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from onnxruntime.quantization import quantize_dynamic
from PIL import Image
from torch.nn import functional

from pretune.backbone.compute import CPU, bfloat16_is_fast
from pretune.backbone.encoders import load_encoder
from pretune.backbone.loading import Backbone, load_backbone
from pretune.config.request import load_definition
from pretune.data.dataset import Example
from pretune.data.files import is_image
from pretune.data.inspection import inspect
from pretune.data.pixel_range import PixelRules
from pretune.features.needs import Needs
from pretune.features.reader import BATCH, Reader, View
from pretune.process import keep_freed_memory

_ROUNDS, _IMAGES, _PHOTO = 6, 24, (4000, 3000)

Sides = dict[str, Callable[[], object]]


def photo_of(file: Path, folder: Path) -> Path:
    enlarged = np.asarray(Image.open(file).convert("RGB").resize(_PHOTO))
    noise = np.random.default_rng(0).integers(-8, 9, (*enlarged.shape[:2], 1), np.int16)
    Image.fromarray((enlarged + noise).clip(0, 255).astype(np.uint8)).save(
        photo := folder / f"{file.stem}.jpg", quality=90
    )
    return photo


def from_files(reader: Reader, files: list[Path]) -> Callable[[], object]:
    views = [*map(View, inspect([Example(file.name, 0, file.parent) for file in files], lambda *_: None))]

    def extract() -> None:
        with tempfile.TemporaryDirectory() as os.environ["PRETUNE_CACHE"]:
            reader.read([views], Needs(features=True, further=True), lambda *_: None)

    return extract


def rivals(backbone: Backbone, files: list[Path], folder: Path) -> Sides:
    """ONNX Runtime has all its optimisations, for one size of batch. Its threads must not spin beside torch's."""
    tower, preprocess = backbone.image.module, backbone.image.preprocess
    pixels = np.stack([preprocess(Image.open(file).convert("RGB")) for file in files])
    batches = preprocess.normalise(torch.from_numpy(pixels)).split(BATCH["cpu"])
    program = torch.onnx.export(tower, (batches[0],), input_names=["pixels"], verbose=False)
    assert program
    program.save(folder / "float32.onnx")
    quantize_dynamic(folder / "float32.onnx", folder / "int8.onnx", ["MatMul", "Gemm"], per_channel=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.force_spinning_stop", "1")

    def run(session: onnxruntime.InferenceSession) -> torch.Tensor:
        return torch.cat([torch.tensor(session.run(None, {"pixels": each.numpy()})[0]) for each in batches])

    exact, plain = (onnxruntime.InferenceSession(folder / f"{name}.onnx", options) for name in ("float32", "int8"))
    cosine = functional.cosine_similarity(run(exact), run(plain)).mean()
    print(f"ONNX Runtime's plain int8 has a mean cosine of {cosine:.3f}")
    return {
        "open_clip": lambda: [*map(tower, batches)],
        "ONNX Runtime": partial(run, exact),
        "ONNX Runtime, plain int8": partial(run, plain),
    }


def seconds_of(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rivals", action="store_true")
    arguments = parser.parse_args()
    keep_freed_memory()
    settings = load_definition("classifier", {}).settings
    backbone, further = load_backbone(settings.backbone), {name: load_encoder(name) for name in settings.encoders or []}
    files = sorted(file for file in arguments.folder.rglob("*") if is_image(file.name))[:_IMAGES]
    exact = Reader(backbone.encoder, CPU, "pad", 1, as_published=False, pixels=PixelRules(quick_jpeg=False))
    fast = replace(exact, compute=replace(CPU, image_precision="int8"), pixels=PixelRules())
    readers = {"float32": exact, "int8": fast, "int8, with DINOv2": replace(fast, further=further)}
    if bfloat16_is_fast():
        readers["bfloat16"] = replace(fast, compute=replace(CPU, image_precision="bfloat16"))
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        os.environ["PRETUNE_CACHE"], photos = scratch, [photo_of(file, Path(scratch)) for file in files]
        print(f"A photo has {photos[0].stat().st_size / 1e6:.1f} MB")
        sides = {name: from_files(reader, files) for name, reader in readers.items()}
        sides |= {f"{name}, photos": from_files(readers[name], photos) for name in ("float32", "int8")}
        sides |= rivals(backbone, files, Path(scratch)) if arguments.rivals else {}
        # In turns, since a machine's speed drifts. The first round warms them up.
        times = [[*map(seconds_of, sides.values())] for _ in range(_ROUNDS)]
    rates = len(files) / np.median(times[1:], axis=0)
    for name, rate in zip(sides, rates, strict=True):
        print(f"{name}: {rate:.1f} images a second, which is {rate / rates[0]:.2f} times float32's")


if __name__ == "__main__":
    main()
