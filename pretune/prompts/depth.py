"""Prompts in deeper layers and in the image tower: IVLP (Rasheed et al., 2023) and MaPLe (Khattak et al., 2023)."""

from pretune.kinds import Integer, OneOf
from pretune.prompts.parameter import Parameter

PARAMETERS = [
    Parameter("depth", Integer(1, 128), "Layers that get prompts of their own, from the first on.", 1),
    Parameter(
        "vision",
        OneOf(("none", "independent", "coupled")),
        "Prompts in the image tower: free vectors, or a linear map of each layer's text prompts.",
        "none",
    ),
]
