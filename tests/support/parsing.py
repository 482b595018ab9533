"""Reading requests with no model and no torch."""

from carpool.protocol.hooks import Hooks
from carpool.protocol.request import Context
from carpool.service.admission import Admission
from carpool.settings import Settings


def context(on_error=lambda error: None):
    settings = Settings(task="text-generation")
    return Context(settings, Hooks(), Admission(settings, 64).check_count, on_error)
