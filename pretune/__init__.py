"""Hyperparameter search for prompt learning on frozen vision-language models.

The names below are the public interface. Every module is private.
"""

from pretune.api import images_to_label, load_prompt, load_search, run_search, run_training
from pretune.errors import InputError
from pretune.features.needs import Needs
from pretune.parts.core.parameter import Parameter
from pretune.parts.core.part import Part
from pretune.parts.encoders import register_encoder
from pretune.version import __version__ as __version__

__all__ = [
    "InputError",
    "Needs",
    "Parameter",
    "Part",
    "images_to_label",
    "load_prompt",
    "load_search",
    "register_encoder",
    "run_search",
    "run_training",
]
