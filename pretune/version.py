"""A cluster runs the files that were sent to it, so an installation's metadata may be of another release."""

__version__ = "0.2.0"
