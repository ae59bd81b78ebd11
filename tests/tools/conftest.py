"""The second tier: postbox with other people's tools. Run it with scripts/test-tools."""

import pytest
from world import World


@pytest.fixture
def engine():
    """The kind of database. A test chooses others with parametrize."""
    return "postgres"


@pytest.fixture
def world(tmp_path, engine):
    with World(tmp_path, engine) as made:
        yield made
