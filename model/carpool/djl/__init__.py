"""The adapter between `model.py` and the service. Only here and there is `djl_python` used."""

from carpool.djl.bootstrap import start
from carpool.djl.hosts import Host

__all__ = ["Host", "start"]
