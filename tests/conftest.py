import os

import pytest


@pytest.fixture(autouse=True, scope="session")
def _own_cache(tmp_path_factory):
    """No test, nor any process that one starts, reads or fills the user's cache of captured graphs."""
    os.environ["AUTOPAR_CACHE"] = str(tmp_path_factory.mktemp("cache"))
