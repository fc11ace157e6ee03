"""Write clips whose class lies only in the order of their frames: each photo zoomed in, and zoomed out.

    python benchmarks/zooming.py PHOTOS OUT

The training, validation and test clips come from different photos.
"""

import random
import sys
from pathlib import Path

import av
import numpy as np
from PIL import Image, ImageOps

_PHOTOS = {"train": 32, "val": 16, "test": 50}
_FRAMES, _SIDE, _CLOSEST = 4, 224, 0.4


def zoomed(photo: Image.Image) -> list[Image.Image]:
    square = ImageOps.fit(photo.convert("RGB"), (_SIDE, _SIDE))
    margins = (_SIDE * (1 - share) / 2 for share in np.geomspace(1, _CLOSEST, _FRAMES))
    return [square.resize(square.size, box=(each, each, _SIDE - each, _SIDE - each)) for each in margins]


def write_clip(path: Path, frames: list[Image.Image]) -> None:
    """Without loss, so that a clip and its reverse have the very same frames."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264rgb", 25, {"crf": "0"}, width=_SIDE, height=_SIDE, pix_fmt="rgb24")
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.asarray(frame), "rgb24")))
        container.mux(stream.encode())


def main(photos: Path, out: Path) -> None:
    files = sorted(photos.rglob("*.jpg"))
    random.Random(0).shuffle(files)
    for split, count in _PHOTOS.items():
        for number in range(count):
            frames = zoomed(Image.open(files.pop()))
            write_clip(out / split / "zooming in" / f"{number}.mkv", frames)
            write_clip(out / split / "zooming out" / f"{number}.mkv", frames[::-1])


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:3]))
