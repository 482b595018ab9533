import pytest

from support.names import SMOL
from support.servers import HOSTS, serving


@pytest.fixture(scope="session", params=HOSTS)
def server(request):
    """One suite, on every host."""
    with serving(request.param, SMOL, max_body_mb=1) as running:
        yield running


def pytest_collection_modifyitems(items):
    def applies(item):
        marker = item.get_closest_marker("only_on")
        return not marker or item.callspec.params["server"] in marker.args

    items[:] = filter(applies, items)
