"""On a Ray node's PYTHONPATH, this gives each worker a simulated card, and leaves a mark in `CARD_MARKS` of its use.

The first use waits until four cards have a worker of the same kind, so that none can do all the work meanwhile.
"""

import os
import sys
from contextlib import ExitStack
from importlib.machinery import PathFinder
from pathlib import Path

_MODES = ExitStack()


def _simulate(compute):
    sys.path.append(str(Path(__file__).parents[1]))
    import psutil
    import torch
    from processes import until
    from simulated import on_card, second_device

    marks, attend = Path(os.environ["CARD_MARKS"]), torch.nn.functional.scaled_dot_product_attention

    def marking(query, *others, **options):
        kind = psutil.Process().cmdline()[0].removeprefix("ray::").partition(".")[0]
        mark = marks / f"{kind} {os.environ['NODE']} {os.environ['CUDA_VISIBLE_DEVICES']}"
        if on_card(query) and not mark.exists():
            mark.touch()
            until(lambda: len([*marks.glob(f"{kind} *")]) == 4)
        return attend(query, *others, **options)

    compute.gpu_fault = lambda: None
    torch.cuda.is_bf16_supported = lambda **_: True
    torch.nn.functional.scaled_dot_product_attention = marking
    _MODES.enter_context(second_device())


class _Finder:
    @staticmethod
    def find_spec(name, path, target=None):
        if name != "pretune.backbone.compute":
            return None
        spec = PathFinder.find_spec(name, path)
        run = spec.loader.exec_module
        spec.loader.exec_module = lambda module: run(module) or _simulate(module)
        return spec


sys.meta_path.insert(0, _Finder)
