"""Testing prompts anew, on the data that the user gives."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from pretune.backbone.compute import Compute, compute_on
from pretune.comparing.sides import ComparedModel, SideTest, draws_from, source_of
from pretune.config.definition import Definition
from pretune.data.listing import Listing
from pretune.data.selection import Selection
from pretune.inference.assessment import select_test_images
from pretune.inference.classifier import Classifier
from pretune.inference.locating import load_saved
from pretune.observer import Observer
from pretune.parts.core.registry import Registry
from pretune.results import Predictions
from pretune.training.evaluator import evaluate


@dataclass(frozen=True)
class TestData:
    """The data, and all else that scoring takes."""

    definition: Definition
    all_images: bool
    registry: Registry
    device: str | None
    observer: Observer

    @cached_property
    def compute(self) -> Compute:
        return compute_on(self.device, self.observer.note)


class ScoredTest(SideTest):
    """The test of a side's prompts on some test data. No model is loaded until the answers are asked for."""

    def __init__(self, side: ComparedModel, test_data: TestData, backbone: str | None) -> None:
        self._test_data, self._moved_backbone = test_data, backbone
        self._prompts = [*map(load_saved, side.prompt_paths())]
        first = self._prompts[0]
        first.parts_from(test_data.registry)  # a missing plugin should not wait for the images
        self._selection = select_test_images(
            first, test_data.definition, test_data.observer, all_images=test_data.all_images
        )
        listing = Listing.of(self._selection)
        super().__init__(side.name, listing, first.backbone.fingerprint, first.select_on, self._seen_by(side))

    def predictions(self, places: list[int]) -> list[Predictions]:
        test_data, selection = self._test_data, self._selection
        pictures, classes = [selection.test[at] for at in places], selection.classes
        labels, found = torch.tensor([picture.example.label for picture in pictures]), []
        for prompt in self._prompts:
            classifier = Classifier(
                prompt, self._moved_backbone, test_data.observer, test_data.compute, test_data.registry
            )
            as_published = bool(selection.dataset.benchmark)
            logits = classifier.file_logits(pictures, classes.names, selection.pixels, as_published=as_published)
            in_half = np.array(evaluate(logits, labels, classes.base_count).predicted)
            found.append(Predictions(in_half, logits.argmax(dim=1).numpy()))
        return found

    def _seen_by(self, side: ComparedModel) -> set[str]:
        """A classifier knows its images, and a search's can be drawn again. Pixels decide, and not names."""
        pictures, observer = self._selection.test, self._test_data.observer
        if calibrations := [prompt.calibration for prompt in self._prompts if prompt.calibration]:
            marks = [picture.marks for picture in pictures]
            fitted = torch.stack([each.has_seen(marks) for each in calibrations]).any(dim=0)
            return {picture.example.name for picture, is_seen in zip(pictures, fitted, strict=True) if is_seen}
        if self._prompts[0].params["method"] == "zeroshot":
            return set()
        if draws := self._draws_of(side):
            used = {
                mark
                for draw in draws
                for picture in (*draw.shots, *draw.val, *draw.unlabelled)
                for mark in picture.marks
            }
            return {picture.example.name for picture in pictures if not used.isdisjoint(picture.marks)}
        _warn_of_unknown_images(side.name, observer.note, all_images=self._test_data.all_images)
        return set()

    def _draws_of(self, side: ComparedModel) -> list[Selection]:
        if not side.search:
            return []
        search, [dataset] = side.search, side.datasets
        sources = dict.fromkeys([source_of(search, dataset), *self._test_data.definition.settings.sources])
        found = (draws_from(source, search, dataset, self._test_data.observer) for source in sources)
        return next(filter(None, found), [])


def _warn_of_unknown_images(name: str, note: Callable[[str], None], *, all_images: bool) -> None:
    risk = "--all-images scores them too" if all_images else "another split may have them among its test images"
    note(f"The images that {name} trained and validated on are not known. If they are in this data, {risk}.")
