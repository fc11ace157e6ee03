"""Evenly spaced frames of a video file. This needs PyAV, which is optional."""

import io
from collections import Counter
from typing import Any

from PIL import Image

from pretune.data.sizes import check_shape
from pretune.errors import InputError

# FFmpeg also reads playlists, through which a file could have it open other files or the network.
_ONLY_THIS_FILE = {"format_whitelist": "mov,avi,matroska,mpeg,mpegts", "protocol_whitelist": "none"}


def decode_video(file: bytes, frames: int) -> list[Image.Image]:
    """Return the middle frame of each of so many equal stretches, upright. A short video repeats frames."""
    with _open(file) as container:
        listed = sum(packet.size > 0 and not packet.is_discard for packet in container.demux(video=0))
    images, decoded = _pick(file, frames, listed)
    if not decoded:
        raise ValueError("a video without frames")
    # Counting packets is nearly free, but some streams have packets that give no frame.
    return images if decoded == listed else _pick(file, frames, decoded)[0]


def _pick(file: bytes, frames: int, length: int) -> tuple[list[Image.Image], int]:
    wanted = Counter((2 * index + 1) * length // (2 * frames) for index in range(frames))
    images, decoded = [], 0
    with _open(file) as container:
        for frame in container.decode(video=0):
            if decoded in wanted:
                check_shape(frame.width, frame.height)
                images += [frame.to_image().rotate(frame.rotation, expand=True)] * wanted[decoded]
            decoded += 1
    return images, decoded


def _open(file: bytes) -> Any:
    try:
        import av
    except ImportError:
        raise InputError("The data holds videos, which need PyAV. Run 'pip install av', or remove them.") from None
    container = av.open(io.BytesIO(file), "r", metadata_errors="replace", container_options=dict(_ONLY_THIS_FILE))
    if not container.streams.video:
        container.close()
        raise ValueError("it holds no video stream")
    return container
