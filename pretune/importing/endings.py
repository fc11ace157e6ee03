"""The tokens after the context, read back from the embeddings that a checkpoint keeps for each training class.

Only the backbone that made those embeddings has them in its table, so reading them also checks the backbone.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from pretune.backbone.loading import Backbone
from pretune.backbone.tokenizer import Ids
from pretune.errors import InputError
from pretune.importing.layouts import Layout

# Half precision moves a vector by up to 0.05% of its length, and by more where its numbers are subnormal.
_RELATIVE_ERROR, _ABSOLUTE_ERROR = 0.005, 1e-5
_AT_ONCE = 256


def read_endings(tensors: Mapping[str, Tensor], layout: Layout, backbone: Backbone) -> list[Ids]:
    """Return each class's frozen words, name and full stop."""
    text, frame, length = backbone.text, backbone.text.tokenizer, layout.params["context_length"]
    starts, endings = tensors[layout.start_key].float(), tensors[layout.ending_key].float()

    def wrong_backbone(cause: str) -> InputError:
        return InputError(
            f"This checkpoint was not trained on {backbone.identity.name}: {cause}. "
            "Name the model that it was trained on with --backbone, such as ViT-B-32:openai or RN50:openai."
        )

    after = frame.positions - len(frame.start) - length
    for key, shape in ((layout.start_key, (len(frame.start), text.width)), (layout.ending_key, (after, text.width))):
        if tensors[key].shape[1:] != shape or not tensors[key].numel():
            raise wrong_backbone(
                f"{key} has shape {[*tensors[key].shape]}, and a context of {length} would leave "
                f"[classes, {shape[0]}, {shape[1]}]"
            )
    if not _same(starts, text.embed(frame.start)):
        raise wrong_backbone(f"{layout.start_key} is not that model's start token")

    # Nearly all rows are padding, so there are few distinct ones to look up.
    distinct, places = endings.flatten(0, 1).unique(dim=0, return_inverse=True)
    table = text.weights["tokens"]
    nearest = torch.cat([torch.cdist(part, table).argmin(dim=1) for part in distinct.split(_AT_ONCE)])
    if not _same(distinct, table[nearest]):
        raise wrong_backbone(f"{layout.ending_key} holds vectors that are none of that model's tokens")

    rows = nearest[places].view(len(endings), -1).tolist()
    sentences = [tuple(row[: row.index(frame.end)]) if frame.end in row else () for row in rows]
    # A name's own last mark may merge with the stop into one token, as in "(small)."
    if not all(sentence and frame.spell(sentence[-1]).endswith(".") for sentence in sentences):
        raise InputError(
            f"The sentences in {layout.ending_key} do not end in a full stop, as pretune's do. "
            "Give a checkpoint of the method's published code."
        )
    return sentences


def _same(stored: Tensor, embeddings: Tensor) -> bool:
    allowed = _RELATIVE_ERROR * embeddings.norm(dim=-1) + _ABSOLUTE_ERROR
    return bool(((stored - embeddings).norm(dim=-1) <= allowed).all())
