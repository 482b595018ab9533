"""The adapter between `model.py` and the service. Only here and there is `djl_python` used."""

from carpool.djl.hosts import Host
from carpool.djl.warm_up import start

__all__ = ["Host", "start"]
