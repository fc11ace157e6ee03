"""The connected Ray's nodes, which on a cluster come and go."""

import math
import time
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import ray
from ray.autoscaler.v2.sdk import get_cluster_status
from ray.exceptions import RayError
from ray.util import placement_group, remove_placement_group

from pretune.cluster.executor import Nodes, Share, allocate, count_cards
from pretune.cluster.worker import failure_of
from pretune.config.settings import Settings
from pretune.observer import Observer

# Seconds to wait for a node that fits a trial: beside nodes that do not, on a head alone, and while one is launched.
PATIENCE, PATIENCE_ALONE, PATIENCE_LAUNCHING = 30, 300, 1800

_Answer = TypeVar("_Answer")


class Capacity:
    """Tells how many trials the nodes have room for, and waits for a node if the cluster can grow."""

    def __init__(self, observer: Observer, *, elastic: bool) -> None:
        self._observer, self._elastic = observer, elastic
        self._known: Nodes = []
        self._asked_at = -math.inf
        self._lacking_since: float | None = None

    @property
    def cards(self) -> int:
        return count_cards(self._nodes())

    def share(self, settings: Settings, *, shares_passes: bool = False) -> Share:
        """Return a worker's share, once some node can hold it."""
        among = partial(allocate, settings, shares_passes=shares_passes)
        if not self.slots(share := among(self._nodes())):
            demand = placement_group([{"CPU": share.cpu, "GPU": share.gpu}])  # which an autoscaler sees
            try:
                while not self.slots(share := among(self._nodes())):
                    time.sleep(0.5)
            finally:
                remove_placement_group(demand)
        return share

    def slots(self, share: Share) -> int:
        """Return how many shares fit now. Raise `InputError` if none has for longer than a node takes to come."""
        nodes = self._nodes()
        if slots := share.slots(nodes):
            self._lacking_since = None
            return slots
        if not self._elastic:
            raise share.unmet(nodes)
        if self._lacking_since is None:
            self._lacking_since = time.monotonic()
            self._observer.note(f"Waiting for a node with {share.cpu:g} cores and {share.gpu:g} GPUs.")
        waited = time.monotonic() - self._lacking_since
        patience = PATIENCE if any(node.get("CPU") for node in nodes) else PATIENCE_ALONE
        if waited > patience and (waited > PATIENCE_LAUNCHING or not _launching()):
            raise share.unmet(nodes)
        return 0

    def openings(self, share: Share) -> int:
        """Return how many shares to ask for. Those beyond what fits are the demand that makes a cluster grow."""
        slots = self.slots(share)
        return slots + max(1, slots // 2) if self._elastic else slots

    def ask(self, share: Share, options: Callable[[], _Answer]) -> _Answer:
        """Call a function where a worker would run, in a process that ends with it and so frees its GPU."""
        remote: Any = ray.remote(num_cpus=share.cpu, num_gpus=share.gpu, max_calls=1)(_call)
        call = remote.remote(options)
        while not ray.wait([call], timeout=1)[0]:
            self.slots(share)
        try:
            answer: _Answer = ray.get(call)
        except RayError as error:
            raise ChildProcessError(f"A worker cannot use its GPU. {failure_of(error).text}") from error
        return answer

    def _nodes(self) -> Nodes:
        if time.monotonic() - self._asked_at > 1:
            self._known = [node["Resources"] for node in ray.nodes() if node["Alive"]]
            self._asked_at = time.monotonic()
        return self._known


def _call(options: Callable[[], _Answer]) -> _Answer:
    return options()


def _launching() -> bool:
    status = get_cluster_status(ray.get_runtime_context().gcs_address or "")
    return bool(status.pending_launches or status.pending_nodes)
