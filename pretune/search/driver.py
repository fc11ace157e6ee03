"""A whole search, from a spec to its result."""

import errno
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from pretune.cache import cache_in_use
from pretune.cluster.executor import RayExecutor
from pretune.cluster.joined_ray import check_address
from pretune.config.spec import Spec
from pretune.data.sources import dataset_names
from pretune.errors import InputError
from pretune.kinds import spell
from pretune.paths import user_path
from pretune.runs.editing import space_changes
from pretune.runs.folder import LOG_FILE, SearchFolder
from pretune.runs.foreign import check_folder
from pretune.runs.observer import Observer
from pretune.runs.records import Manifest
from pretune.runs.stored import StoredSearch
from pretune.search.mending import is_winner_damaged, reopen_damaged_winner
from pretune.search.plan import planned_trials
from pretune.search.preparation import announce_device
from pretune.search.queue import SearchQueue
from pretune.search.results import SearchResult
from pretune.search.resuming import continuing, left_behind
from pretune.search.rounds import Round
from pretune.search.stages import Stages
from pretune.search.variants import Variants
from pretune.tracking.buffered import BufferedTracker
from pretune.tracking.store import check_own_store, folder_uri
from pretune.training.execution import Executor


def search(
    spec: Spec,
    out: Path | None,
    tracking_uri: str | None,
    observer: Observer,
    address: str | None = None,
    executor: Executor | None = None,
) -> SearchResult:
    """Run, resume or extend a search, on Ray unless another `executor` is given.

    Ray is not needed until the data and the backbone have proved good.
    """
    deadline = time.monotonic() + (spec.settings.time_limit or math.inf)
    latest = Round.latest(spec, user_path(out or spec.default_folder()))
    folder = latest.folder
    folder.check_unused()
    if earlier := latest.manifest():
        folder.check_settings(spec.identity(), earlier)
        spec = continuing(spec, earlier, folder.records())
    _check_rounds(spec, latest, earlier)
    if not tracking_uri:
        check_own_store("pretune search", folder.path)
    if address:
        check_address(address)
    else:
        announce_device(spec.settings, observer)
    tracker = BufferedTracker(tracking_uri or folder_uri(folder.path), observer)
    if tracking_uri:
        tracker.connect()
    variants = Variants(spec, observer, latest.listings())
    spec = variants.spec
    ray = RayExecutor(spec, address, folder.path / LOG_FILE, observer)

    with _naming_a_full_disk(folder), folder.locked(), cache_in_use(), ray:
        current, manifest = Round.latest(spec, folder.path).entered(variants, observer)
        folder, storage = current.folder, current.storage
        records = reopen_damaged_winner(StoredSearch(folder, manifest, folder.records_under(manifest)), observer)
        variants.admit(left_behind(spec, manifest, records))
        variants.first.rename(manifest.datasets)
        _note_edit(earlier, manifest, observer)
        manifest = replace(manifest, planned=planned_trials(spec, variants.fill, records))
        stages = Stages(variants, observer, executor or ray, ray if address else None)
        manifest = stages.settle_precision(manifest, records)
        stages.encode(spec.settings.draws)
        # Only now, so that a start that was given up during the long encoding binds nobody.
        folder.save_manifest(manifest, variants.first.listings())
        if storage:
            storage.send_manifest()
        keepers = [storage.send] if storage else []
        watchers = [observer.update, tracker.update]
        queue = SearchQueue(spec, folder, manifest, variants.fill, keepers, watchers, observer.note, deadline)
        observer.begin(StoredSearch(folder, manifest, queue.records))
        stages.open(queue)
        observer.stage("Opening MLflow")
        status = "FAILED"
        try:
            tracker.open(StoredSearch(folder, manifest, queue.records))
            stages.run(queue)
            extent = "equal_time" if spec.settings.equal_time else "--trials"
            if not stages.has_trained and not queue.remaining:
                more = "" if spec.settings.sampler == "grid" else f" A larger {extent} extends the search."
                observer.note(f"{folder.path} already holds every trial asked for.{more}")
            for given in queue.sampling.unrun if earlier else ():
                observer.note(f"No trial is left for the enqueued {spell([given])[1:-1]}. Raise {extent}.")
            if any((run.role, run.state) == ("trial", "complete") for run in queue.records):
                status = "FINISHED"
        except KeyboardInterrupt:
            status = "KILLED"
            raise
        finally:
            stored = StoredSearch(folder, manifest, queue.records)
            tracker.close(stored, status)
        if is_winner_damaged(stored):
            raise InputError(
                f"The winner's prompt in {folder.path} is damaged. The same command trains that run again."
            )
    return SearchResult.of(stored, tracker, exhausted=queue.sampling.exhausted, finished=not queue.remaining)


def _check_rounds(spec: Spec, latest: Round, manifest: Manifest | None) -> None:
    """Refuse to overwrite others' files, in this round and in the one that changed data would begin."""
    names = dataset_names(spec.settings.sources)
    rounds = [(latest, manifest.datasets if manifest else names)]
    if manifest and spec.settings.cross_validates:
        rounds.append((Round.of(spec, latest.folder.next_round()), names))
    for each, datasets in rounds:
        check_folder(each.folder, datasets, each.storage)
        if each.storage:
            each.storage.check_replaceable(datasets)


def _note_edit(earlier: Manifest | None, manifest: Manifest, observer: Observer) -> None:
    if (
        earlier
        and earlier.round == manifest.round
        and (changes := space_changes(earlier.parameters, manifest.parameters))
    ):
        observer.note(
            f"This is version {len(manifest.spaces)} of the space: {'; '.join(changes)}. "
            "Earlier trials stay, inform the sampler, and can still win."
        )


@contextmanager
def _naming_a_full_disk(folder: SearchFolder) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise OSError(
            f"The disk of {folder.path}, or that of the temporary folder, is full. Make room, and the same command "
            "resumes. Finished trials are saved."
        ) from error
