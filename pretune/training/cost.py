"""Measuring the arithmetic and the time that a computation takes."""

import math
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

from pretune.backbone.compute import Compute
from pretune.backbone.image_tower import ImageTower
from pretune.results import Cost


def measure(compute: Callable[[], object]) -> Cost:
    """Run it once to fill any caches, once to count the FLOPs of its products and convolutions, and once to time it."""
    unknown_to_torch: dict[Any, Any] = {torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: _attention_flops}
    if hasattr(torch.ops.mkldnn, "_linear_pointwise"):
        unknown_to_torch[torch.ops.mkldnn._linear_pointwise] = _linear_flops
    with torch.no_grad():
        compute()
        with FlopCounterMode(display=False, custom_mapping=unknown_to_torch) as counter:
            compute()
        start = _now()
        compute()
        return Cost(counter.get_total_flops(), 1000 * (_now() - start))


def encoding_cost(tower: ImageTower, compute: Compute) -> Cost:
    """Return that of one image's pass through an unprompted tower."""
    width, height = tower.preprocess.size
    blank = np.zeros((1, 3, height, width), np.uint8)
    return measure(lambda: tower.encode([blank], compute.for_images))


def cost_refusal(cost: Cost, max_gflops: float) -> str | None:
    gflops = cost.flops / 1e9
    if gflops <= max_gflops:
        return None
    return f"It takes more than max_gflops allows: {gflops:.4g} GFLOPs an image, against {max_gflops:g}."


def _now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def _linear_flops(x: torch.Size, weight: torch.Size, *_: Any, **__: Any) -> int:
    return 2 * math.prod(x) * weight[0]


def _attention_flops(query: torch.Size, key: torch.Size, *_: Any, **__: Any) -> int:
    return 4 * math.prod(query) * key[-2]
