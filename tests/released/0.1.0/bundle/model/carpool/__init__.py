"""Batched inference in which every input gets the answer it would get alone."""

from carpool.api import Model, load
from carpool.errors import BadRequest, CarpoolError, SetupError

__all__ = ["BadRequest", "CarpoolError", "Model", "SetupError", "load"]
