"""Testing prompts anew, on the data that the user gives."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch

from pretune.backbone.compute import Compute, compute_on
from pretune.comparing.contender import Contender
from pretune.comparing.originals import draws_from, source_of
from pretune.comparing.sittings import Answers, Sitting
from pretune.config.spec import Spec
from pretune.data.selection import Selection
from pretune.inference.assessment import select_test_images
from pretune.inference.classifier import Classifier
from pretune.inference.locating import load_saved
from pretune.parts.core.registry import Registry
from pretune.runs.observer import Observer
from pretune.runs.records import Listing
from pretune.training.evaluation import evaluate


@dataclass(frozen=True)
class Examiner:
    """The data, and all else that scoring takes."""

    spec: Spec
    all_images: bool
    registry: Registry
    device: str | None
    observer: Observer

    @cached_property
    def compute(self) -> Compute:
        return compute_on(self.device, self.observer.note)


class ScoredSitting(Sitting):
    """The test of a side's prompts on the examiner's data. No model is loaded until the answers are asked for."""

    def __init__(self, side: Contender, examiner: Examiner, backbone: str | None) -> None:
        self._examiner, self._moved_backbone = examiner, backbone
        self._prompts = [*map(load_saved, side.prompt_paths())]
        first = self._prompts[0]
        first.parts_from(examiner.registry)  # a missing plugin should not wait for the images
        self._selection = select_test_images(first, examiner.spec, examiner.observer, all_images=examiner.all_images)
        listing = Listing.of(self._selection)
        super().__init__(side.name, listing, first.backbone.fingerprint, first.select_on, self._seen_by(side))

    def answers(self, places: list[int]) -> list[Answers]:
        examiner, selection = self._examiner, self._selection
        pictures, classes = [selection.test[at] for at in places], selection.classes
        labels, found = torch.tensor([picture.example.label for picture in pictures]), []
        for prompt in self._prompts:
            classifier = Classifier(
                prompt, self._moved_backbone, examiner.observer, examiner.compute, examiner.registry
            )
            as_published = selection.dataset.benchmark
            logits = classifier.file_logits(pictures, classes.names, selection.pixels, as_published=as_published)
            in_half = torch.tensor(evaluate(logits, labels, classes.base_count).predicted) == labels
            among_all = logits.argmax(dim=1) == labels
            found.append(Answers(in_half.numpy(), among_all.numpy()))
        return found

    def _seen_by(self, side: Contender) -> set[str]:
        """A classifier knows its images, and a search's can be drawn again. Pixels decide, and not names."""
        pictures, observer = self._selection.test, self._examiner.observer
        if calibrations := [prompt.calibration for prompt in self._prompts if prompt.calibration]:
            marks = [picture.marks for picture in pictures]
            fitted = torch.stack([each.has_seen(marks) for each in calibrations]).any(dim=0)
            return {picture.example.name for picture, is_seen in zip(pictures, fitted, strict=True) if is_seen}
        if self._prompts[0].params["method"] == "zeroshot":
            return set()
        if draws := self._draws_of(side):
            used = {picture.pixels for draw in draws for picture in (*draw.shots, *draw.val)}
            return {picture.example.name for picture in pictures if picture.pixels in used}
        _warn_of_unknown_images(side.name, observer.note, all_images=self._examiner.all_images)
        return set()

    def _draws_of(self, side: Contender) -> list[Selection]:
        if not side.search:
            return []
        search, [dataset] = side.search, side.datasets
        sources = dict.fromkeys([source_of(search, dataset), *self._examiner.spec.settings.sources])
        found = (draws_from(source, search, dataset, self._examiner.observer) for source in sources)
        return next(filter(None, found), [])


def _warn_of_unknown_images(name: str, note: Callable[[str], None], *, all_images: bool) -> None:
    risk = "--all-images scores them too" if all_images else "another split may have them among its test images"
    note(f"The images that {name} trained and validated on are not known. If they are in this data, {risk}.")
