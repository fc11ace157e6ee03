"""A step as a CUDA graph. On a GPU, launching a small step's kernels takes longer than running them."""

import weakref
from collections.abc import Callable

import torch
from torch import Tensor

from pretune.features.images import Images

# The optimiser's state and the libraries' workspaces must exist before the capture.
_STEPS_BEFORE_CAPTURE = 3


class CapturedStep:
    """For steps that take features alone, in batches of one size. Each call is exactly one step."""

    def __init__(self, step: Callable[[Images, Tensor], Tensor]) -> None:
        # Weakly, or the graph's memory would outlive its trainer until a collection.
        self._method, self._calls = weakref.WeakMethod(step), 0
        self._graph, self._stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()

    def __call__(self, images: Images, labels: Tensor) -> Tensor:
        step = self._method()
        assert step
        assert images.placed is not None
        self._calls += 1
        if self._calls <= _STEPS_BEFORE_CAPTURE:
            self._stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._stream):
                loss = step(images, labels)
            torch.cuda.current_stream().wait_stream(self._stream)
            return loss
        if self._calls == _STEPS_BEFORE_CAPTURE + 1:
            self._features, self._labels = images.placed.clone(), labels.clone()
            with torch.cuda.graph(self._graph, stream=self._stream):
                self._loss = step(Images(placed=self._features), self._labels)
        self._features.copy_(images.placed)
        self._labels.copy_(labels)
        self._graph.replay()
        return self._loss.clone()
