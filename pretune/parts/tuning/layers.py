"""This tunes whole upper layers, as in Skip Tuning (Wu et al., 2025).

It trains every weight from the layer `tuning_from` on, with the final norms and the projections. Each run's prompt file
then takes 250 MB on CLIP ViT-B/16.
"""

from pretune.parts.tuning import Replacing, first_layer_parameter, rate_parameter


class Layers(Replacing):
    """Every weight from the first tuned layer on, the final norm and the projection included."""

    name = "layers"

    tuning_from = first_layer_parameter(7)
    # A context's usual rate then gives these the published one.
    tuning_rate = rate_parameter(0.01)

    def tunes(self, name: str) -> bool:
        return True
