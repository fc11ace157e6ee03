"""The self-test as one Markdown table, a row at a time."""

import os
import platform
from collections import defaultdict
from collections.abc import Callable, Iterator

import torch

from pretune.backbone.compute import Compute
from pretune.selftest.agreement import Agreement, agreements
from pretune.selftest.models import random_clip
from pretune.selftest.speed import images_a_second, trials_a_minute, trials_a_minute_on_workers
from pretune.version import __version__

_WORKERS = 4


def run_selftest(compute: Compute, show: Callable[[str], None]) -> bool:
    """Return whether the device agreed with the CPU throughout."""
    show("| Check | Result |\n| --- | --- |")
    versions = f"pretune {__version__}, torch {torch.__version__}, Python {platform.python_version()}"
    show(f"| Device | {compute.name} in {compute.precision}, {os.cpu_count()} cores; {versions} |")
    by_way = defaultdict[str, list[Agreement]](list)
    for each in agreements(random_clip(small=True), compute):
        by_way[each.way].append(each)
    for way, found in by_way.items():
        sound = [each.difference or 0 for each in found if not each.fault]
        within = f", within {max(sound):.1e}" if sound else ""
        show(f"| Against the CPU: {way} | {len(sound)} of {len(found)} methods agree{within} |")
    faults = [each for found in by_way.values() for each in found if each.fault]
    for each in faults:
        show(f"| **Fault**: {each.method}, {each.way} | {each.fault} |")
    for check, result in _speeds(compute):
        show(f"| {check} | {result} |")
    return not faults


def _speeds(compute: Compute) -> Iterator[tuple[str, str]]:
    backbone, on_gpu = random_clip(small=False), compute.device == "cuda"
    whole, bare = images_a_second(backbone, compute, 16 if on_gpu else 3)
    yield "Encoding with ViT-B/16", f"{whole:,.1f} images a second from files, and {bare:,.1f} from ready pixels"
    few, many = (8, 48) if on_gpu else (4, 4)

    def rate(trials: float) -> str:
        return f"{trials:,.1f} a minute"

    yield "EuroSAT trials, one at a time", rate(trials_a_minute(backbone, compute, few, shares=False))
    yield "The same in shared passes", rate(trials_a_minute(backbone, compute, many, shares=True))
    if on_gpu:
        yield f"The same on {_WORKERS} workers", rate(trials_a_minute_on_workers(compute, many, _WORKERS))
