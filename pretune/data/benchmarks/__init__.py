"""The published benchmarks are read as CoOp (Zhou et al., 2022) lays them out.

Set the variable `PRETUNE_DATA` to the folder that holds them, which CoOp calls `DATA`, and give a name as `--data`.
Without the variable, they are sought in the working folder. A benchmark's own folder works as `--data` too. Reading
changes nothing in that folder, and uses none of the `.pkl` files that CoOp leaves there.

Each benchmark has CoOp's template. `fgvc_aircraft` also needs its `images_variant_*.txt`. Those with only test images
are for `pretune evaluate`, and may use ImageNet's own `classnames.txt`. ImageNet-A and ImageNet-R have 200 classes.
"""

import os
import tomllib
from dataclasses import dataclass
from importlib import resources
from pathlib import Path

from pretune.data.dataset import PLAIN_TEMPLATE
from pretune.paths import user_path

SPLIT_FILE = "split file"
# The originals are on Google Drive, which serves no plain download.
_SPLIT_FILES_URL = "https://raw.githubusercontent.com/linzhiqiu/cross_modal_adaptation/main/splits"


@dataclass(frozen=True)
class Download:
    """A file that a benchmark needs: where to fetch it, and how to check and unpack it."""

    url: str
    sha256: str | None
    members: dict[str, str] | None = None
    """For an archive: where its members go in the benchmark's folder. A member may lie in an inner archive."""

    @property
    def file_name(self) -> str:
        return self.url.rpartition("/")[2]


@dataclass(frozen=True)
class Benchmark:
    """An entry of the catalogue, by which a published data set is found, fetched, read and recognised."""

    name: str
    folder: str
    images: str
    layout: str
    listing: str
    """The file that names the classes."""
    sizes: list[int]
    """Of the published train, val and test splits."""
    template: str = PLAIN_TEMPLATE
    listing_sha256: str | None = None
    first_image: str | None = None
    """Tells the published split file from another of its sizes, where no checksum is known."""
    archive: Download | None = None
    by_hand: str = ""
    """Where to get the images, if there is no archive to fetch."""

    @property
    def split_download(self) -> Download | None:
        url = f"{_SPLIT_FILES_URL}/{self.listing}"
        return Download(url, self.listing_sha256) if self.layout == SPLIT_FILE else None

    @property
    def downloads(self) -> list[Download]:
        return [each for each in (self.split_download, self.archive) if each]

    def home(self) -> Path:
        return user_path(os.environ.get("PRETUNE_DATA") or ".") / self.folder


BENCHMARKS = {
    name: Benchmark(name, **entry | {"archive": Download(**entry["archive"]) if "archive" in entry else None})
    for name, entry in tomllib.loads(resources.files(__name__).joinpath("catalogue.toml").read_text("utf-8")).items()
}


def benchmark_name(source: str) -> str:
    """Return the benchmark that some data goes by the name of. Its provenance says whether it is the real thing."""
    path = Path(source)
    name = (path.parent if path.suffix == ".json" else path).name.lower()
    return next((each.name for each in BENCHMARKS.values() if each.folder == name), name)
