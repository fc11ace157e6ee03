"""Loading a checkpoint's weights into a model, so that none is left over and none stays as it was initialised."""

from collections.abc import Mapping

import torch
from torch import Tensor

from pretune.backbone.loading import Backbone
from pretune.errors import InputError, bullets
from pretune.importing.layouts import Layout
from pretune.model.model import Model
from pretune.parts.core.arguments import Towers
from pretune.parts.core.parameter import Params
from pretune.parts.core.registry import BUILT_IN


def check_keys(tensors: Mapping[str, Tensor], layout: Layout) -> None:
    """Find all that can be found without the backbone, which may take minutes to download."""
    wanted = [layout.start_key, layout.ending_key]
    for source in layout.sources.values():
        wanted += [source] if isinstance(source, str) else source
    problems = [f"{key} is missing" for key in wanted if key not in tensors]
    problems += [f"{key} is not known" for key in tensors if key not in wanted and key not in layout.ignored]
    if problems:
        raise InputError(
            f"The keys are not exactly those of {layout.params['method']}, so the prompt would not be the one that was "
            f"trained. Give a checkpoint of the method's published code, or rename the keys:{bullets(problems, 20)}"
        )
    if unusable := [key for key in wanted if not _is_finite(tensors[key])]:
        raise InputError(
            "These weights hold NaN or infinity, or are not plain floating-point tensors. If training diverged, "
            f"import an earlier epoch, or train again at a lower rate:{bullets(unusable, 20)}"
        )


def prompt_tensors(
    tensors: Mapping[str, Tensor], layout: Layout, params: Params, backbone: Backbone
) -> dict[str, Tensor]:
    """Return a prompt's tensors, in float32."""
    with torch.random.fork_rng(devices=[]):
        model = Model(BUILT_IN.parts_of(params), Towers(backbone.text, backbone.image), [])
    problems = []
    for name, weight in model.state_dict().items():
        source = layout.sources[name]
        keys, shape = ([source], weight.shape) if isinstance(source, str) else (source, weight.shape[1:])
        problems += [
            f"{key} has shape {[*tensors[key].shape]}, not {[*shape]}" for key in keys if tensors[key].shape != shape
        ]
    if problems:
        raise InputError(
            f"These weights do not fit {params['method']} on {backbone.identity.name}. "
            f"Name the model that they were trained on with --backbone:{bullets(problems, 20)}"
        )
    model.load_state_dict(
        {
            name: tensors[source] if isinstance(source, str) else torch.stack([tensors[key].float() for key in source])
            for name, source in layout.sources.items()
        }
    )
    return model.tensors()


def _is_finite(tensor: Tensor) -> bool:
    plain = tensor.is_floating_point() and tensor.layout == torch.strided and tensor.is_cpu
    return plain and bool(tensor.float().isfinite().all())
