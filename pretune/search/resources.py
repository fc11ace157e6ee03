"""How much of the cluster each trial gets, and how many run at once."""

from dataclasses import dataclass

from pretune.errors import InputError
from pretune.search.settings import Settings

_GPU_SHARE = 0.25
_CORES = 2
_MOST_CORES = 8


@dataclass(frozen=True)
class Share:
    cpu: float
    gpu: float
    concurrency: int


def allocate(settings: Settings, nodes: list[dict[str, float]]) -> Share:
    """Fill in what the settings leave open from the nodes' resources, which need not be the driver's."""
    sizes = [(node.get("CPU", 0.0), node.get("GPU", 0.0)) for node in nodes]
    gpu = settings.gpu if settings.gpu is not None else _GPU_SHARE * any(gpus for _, gpus in sizes)
    usable = [(cores, gpus) for cores, gpus in sizes if cores and gpus >= gpu]
    # TPE learns only from trials that have ended, so with everything running at once it would propose nothing.
    most = settings.concurrency or (max(1, settings.trials // 4) if settings.sampler == "tpe" else settings.trials)

    cpu = settings.cpu
    if cpu is None and gpu:
        cpu = min([_CORES, *(cores / (gpus * int(1 / gpu)) for cores, gpus in usable)])
        cpu = min(cpu, max(1, int(cpu)))  # whole cores, or a part of one
    elif cpu is None:
        spare = sum(cores for cores, _ in usable) // most
        fewest = 1 if settings.concurrency else _CORES
        cpu = min(max(fewest, spare), _MOST_CORES, max((cores for cores, _ in usable), default=1))

    slots = sum(int(min(cores / cpu + 1e-6, gpus * int(1 / gpu) if gpu else most)) for cores, gpus in usable)
    if not slots:
        largest = max(sizes, default=(0, 0))
        raise InputError(
            f"A trial asks for {cpu:g} cores and {gpu:g} GPUs, but the largest node has {largest[0]:g} cores and "
            f"{largest[1]:g} GPUs. Lower resources, or leave it unset."
        )
    return Share(cpu, gpu, min(most, slots))
