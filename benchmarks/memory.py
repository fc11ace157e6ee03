"""Measure the process's peak memory over steps at batch 32 on many classes, on the CPU, the whole model loaded.

python benchmarks/memory.py {clip,siglip} [--classes 1000] [--method cocoop] [--steps 3]
"""

import argparse
import resource
import sys

from workload import ARCHITECTURES, median_seconds, random_model, step_of, trainer_for

from pretune.backbone.compute import CPU
from pretune.process import keep_freed_memory

assert sys.platform != "win32"  # which has no `resource`


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("family", choices=ARCHITECTURES)
    parser.add_argument("--classes", type=int, default=1000)
    parser.add_argument("--method", choices=["pre", "cocoop"], default="pre")
    parser.add_argument("--steps", type=int, default=3)
    arguments = parser.parse_args()
    keep_freed_memory()
    model = random_model(arguments.family)
    trainer = trainer_for(model, arguments.classes, CPU, method=arguments.method, batch_size=32)
    seconds = median_seconds(step_of(trainer), arguments.steps)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(f"{arguments.family}, {arguments.classes} classes: {peak / 1e9:.2f} GB at the peak, {seconds:.2f} s a step")


if __name__ == "__main__":
    main()
