"""How long a user waits for a first classifier, and then for a first prediction. Every time is a whole process's.

python benchmarks/waiting.py CLASS_FOLDERS
"""

import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from pretune.decision.search import Search

PRETUNE = [sys.executable, "-m", "pretune"]
_REPEATS = 5
_ENCODING_ONCE = """
import sys, open_clip, torch
from PIL import Image
model, _, transform = open_clip.create_model_and_transforms("ViT-B-16-quickgelu", "openai")
with torch.no_grad():
    for first in range(1, len(sys.argv), 8):
        model.eval().encode_image(torch.stack([transform(Image.open(file)) for file in sys.argv[first : first + 8]]))
"""


def seconds_of(*command: object) -> float:
    start = time.perf_counter()
    subprocess.run([*map(str, command)], check=True, capture_output=True)
    return time.perf_counter() - start


def first_classifier(data: Path, out: Path) -> tuple[float, float]:
    """Return the seconds until every image is encoded, and until the folder has a winner. Then interrupt the search."""
    command = [*PRETUNE, "search", "--space=classifier", f"--data={data}", f"--out={out}"]
    start = time.perf_counter()
    with subprocess.Popen(command, stderr=subprocess.DEVNULL, preexec_fn=_hear_interrupts) as search:
        while not (out / "search.json").exists() and search.poll() is None:
            time.sleep(0.05)
        encoded = time.perf_counter() - start
        while not Search.open(out).winner and search.poll() is None:
            time.sleep(0.05)
        usable = time.perf_counter() - start
        search.send_signal(signal.SIGINT)
    return encoded, usable


def _hear_interrupts() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # a shell makes its background jobs ignore it


def main() -> None:
    data = Path(sys.argv[1])
    files = sorted(data.glob("*/*"))
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["PRETUNE_CACHE"], out = f"{scratch}/cache", Path(scratch, "out")
        stock = seconds_of(sys.executable, "-c", _ENCODING_ONCE, *files)
        encoded, usable = first_classifier(data, out)
        print(f"{len(files)} images: a classifier after {usable:.1f} s, which is {usable / encoded:.2f} times the")
        print(f"search's own encoding, and {usable / stock:.2f} times the {stock:.1f} s of a script on open_clip")

        new = [Path(scratch, f"{at}{file.suffix}") for at, file in enumerate(files[: _REPEATS + 1])]
        for file, copy in zip(files, new, strict=False):
            copy.write_bytes(file.read_bytes() + b"\0")  # so that the cache lacks it
        (first, _), *later = [
            (seconds_of(*PRETUNE, "predict", out, file), seconds_of(sys.executable, "-c", "import torch"))
            for file in new
        ]
        ours, bare = (median(times) for times in zip(*later, strict=True))
        print(f"predict on one image: {first:.1f} s the first time, and then {ours:.2f} s")
        print(f"That is {ours / bare:.2f} times the {bare:.2f} s of importing torch")


if __name__ == "__main__":
    main()
