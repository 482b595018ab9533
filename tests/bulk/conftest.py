import pytest

from carpool.platform.cache import cache_folder

_KERNELS = cache_folder() / "kernels"
_KERNELS.mkdir(parents=True, exist_ok=True)


@pytest.fixture(autouse=True)
def outside_the_checkout(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    cache_folder().mkdir(parents=True)
    (cache_folder() / "kernels").symlink_to(_KERNELS)  # Or each test would compile them again.
