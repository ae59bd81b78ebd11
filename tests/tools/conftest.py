"""The second tier: postbox with other people's tools. Run it with scripts/test-tools."""

import pytest
from world import World


@pytest.fixture
def world(tmp_path):
    with World(tmp_path) as made:
        yield made
