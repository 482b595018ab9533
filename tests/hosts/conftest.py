import pytest

from support.names import SMOL
from support.servers import HOSTS, serving


@pytest.fixture(scope="session", params=HOSTS)
def server(request):
    """One suite, on every host."""
    with serving(request.param, SMOL, max_body_mb=1) as running:
        yield running


@pytest.fixture
def live_server(server):
    if server.shares_status:
        pytest.skip("dynamic mode answers only when its whole batch is done")
    return server
