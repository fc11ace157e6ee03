"""This is the first stage of 2SFS (Farina et al., 2025). It trains the gain and the bias of every layer norm."""

from pretune.parts.tuning import Replacing


class Norms(Replacing):
    """The gain and the bias of every layer norm."""

    name = "norms"

    def tunes(self, name: str) -> bool:
        return "norm" in name
