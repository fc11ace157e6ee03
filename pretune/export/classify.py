"""Classify images with the model beside this file. It needs only onnxruntime, NumPy and Pillow.

python classify.py IMAGE...

It prints a line of JSON for each image. HEIC photos also need pillow-heif.
"""

import json
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from PIL import Image

from pretune.data.decoding import decode
from pretune.data.formats import allow_large_images
from pretune.data.pixel_range import PixelRules


def classify(paths: Iterable[str], folder: Path = Path(__file__).parent) -> Iterator[dict[str, Any]]:
    about = json.loads((folder / "model.json").read_bytes())
    session, labels = onnxruntime.InferenceSession(str(folder / "model.onnx")), about["labels"]
    how = about["preprocess"]
    pixel_range = tuple(how["pixel_range"]) if isinstance(how["pixel_range"], list) else how["pixel_range"]
    rules = PixelRules(pixel_range, how["deep_colour"], how["fourth_band"], how["quick_jpeg"])
    for path in paths:
        pixels = np.asarray(fitted(decode(Path(path).read_bytes(), rules), how))
        [probabilities], *unknown = session.run(None, {"pixels": pixels[None]})
        yield {
            "image": path,
            "label": labels[probabilities.argmax()],
            "probabilities": dict(zip(labels, probabilities.tolist(), strict=True)),
            "confidence": float(probabilities.max()),
            "unknown": bool(unknown[0][0]) if unknown else None,
        }


def fitted(image: Image.Image, preprocess: dict[str, Any]) -> Image.Image:
    """Return it in the model's size: squashed, cropped in the middle, or padded with black."""
    (width, height), resampling = preprocess["size"], Image.Resampling[preprocess["interpolation"].upper()]
    if preprocess["fit"] == "squash":
        return image.resize((width, height), resampling)
    if preprocess["fit"] == "crop":
        across, down = (int(max(width, height) * side / min(image.size)) for side in image.size)
        left, top = round((across - width) / 2), round((down - height) / 2)
    else:
        scale = min(width / image.width, height / image.height)
        across, down = (max(1, round(scale * side)) for side in image.size)
        left, top = -((width - across) // 2), -((height - down) // 2)
    return image.resize((across, down), resampling).crop((left, top, left + width, top + height))


if __name__ == "__main__":
    allow_large_images()
    for answer in classify(sys.argv[1:]):
        print(json.dumps(answer), flush=True)
