"""Ways to fuse the image into the context: CoCoOp's (Zhou et al., 2022), and QNet's (Shi et al.) with its ablations."""

from pretune.kinds import Flag, OneOf
from pretune.prompts.parameter import Parameter, when

FUSIONS = {
    "add": f"{__name__}.plain:Add",
    "quaternion": f"{__name__}.quaternion:Joint",
    "quaternion_separate": f"{__name__}.quaternion:Separate",
    "concat": f"{__name__}.plain:Concat",
    "mlp": f"{__name__}.plain:Mlp",
    "adapter": f"{__name__}.plain:Adapter",
    "cross_attention": f"{__name__}.cross_attention:CrossAttention",
}
"""Each is built from the widths and the parameters, and maps the context and the images to a context for each image."""

OVER_PATCHES = ("cross_attention",)
"""These take patch tokens. The others take unit features."""

_QUATERNION = when("fusion", "quaternion", "quaternion_separate")

PARAMETERS = [
    Parameter("fusion", OneOf(("none", *FUSIONS)), "How each image changes the context.", "none"),
    Parameter(
        "fusion_skip",
        Flag(),
        "Add the context to the fusion's output, which would otherwise replace it.",
        False,
        when("fusion", "quaternion", "quaternion_separate", "concat", "mlp"),
    ),
    Parameter("zero_real_axis", Flag(), "Keep the data off the quaternions' real axis.", True, _QUATERNION),
    Parameter("quaternion_init", OneOf(("glorot", "he")), "The scale of the first weights.", "glorot", _QUATERNION),
    Parameter(
        "quaternion_modulus",
        OneOf(("uniform", "chi")),
        "The distribution of the first weights' size.",
        "uniform",
        _QUATERNION,
    ),
]
