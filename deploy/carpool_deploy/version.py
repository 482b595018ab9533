"""The version, which a checkout that is not installed knows too."""

__version__ = "0.1.0"
