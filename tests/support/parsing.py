"""Reading requests with no model and no torch."""

from carpool.protocol.hook_thread import HookThread
from carpool.protocol.request import Context
from carpool.service.admission import Admission
from carpool.settings import Settings


def run_at_once(request_id, work):
    work()


def context(on_error=lambda error: None):
    settings = Settings(task="text-generation")
    return Context(
        settings, HookThread(), Admission(settings, 64).check_count, on_error, run_at_once
    )
