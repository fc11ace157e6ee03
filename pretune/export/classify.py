"""Classify images with the model beside this file. It needs only onnxruntime, NumPy and Pillow.

python classify.py IMAGE...

It prints a line of JSON for each image.
"""

import json
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from PIL import ExifTags, Image, PngImagePlugin

PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY  # a colour profile may be large

_TURNS = ("FLIP_LEFT_RIGHT", "ROTATE_180", "FLIP_TOP_BOTTOM", "TRANSPOSE", "ROTATE_270", "TRANSVERSE", "ROTATE_90")


def classify(paths: Iterable[str], folder: Path = Path(__file__).parent) -> Iterator[dict[str, Any]]:
    about = json.loads((folder / "model.json").read_bytes())
    session, labels = onnxruntime.InferenceSession(str(folder / "model.onnx")), about["labels"]
    for path in paths:
        with Image.open(path) as image:
            pixels = np.asarray(fitted(as_seen(image, about["preprocess"]["pixel_range"]), about["preprocess"]))
        [probabilities], *unknown = session.run(None, {"pixels": pixels[None]})
        yield {
            "image": path,
            "label": labels[probabilities.argmax()],
            "probabilities": dict(zip(labels, probabilities.tolist(), strict=True)),
            "confidence": float(probabilities.max()),
            "unknown": bool(unknown[0][0]) if unknown else None,
        }


def as_seen(image: Image.Image, pixel_range: list[float] | None) -> Image.Image:
    """Return the picture upright, in 8-bit RGB, and on white where it was transparent."""
    image.load()
    if (orientation := image.getexif().get(ExifTags.Base.Orientation, 1)) in range(2, 9):
        image = image.transpose(Image.Transpose[_TURNS[orientation - 2]])
    if image.mode.startswith(("I", "F")):
        if not pixel_range:
            raise ValueError("This model has no range for images of more than 8 bits. Convert the image to 8 bits.")
        black, white = pixel_range
        values = np.nan_to_num(np.asarray(image, np.float64), posinf=0, neginf=0)
        image = Image.fromarray(((values - black) * 255 / (white - black or 1)).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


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
    for answer in classify(sys.argv[1:]):
        print(json.dumps(answer), flush=True)
