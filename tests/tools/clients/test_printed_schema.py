"""What `postbox migrate --print` prints installs through each database's own client, and a sidecar runs on it."""

import subprocess
import sys
from urllib.parse import urlsplit

import pytest
from warehouse import Warehouse
from workers import MysqlWorker, SqliteWorker
from world import BINARY, ROOT


def printed(dialect):
    return subprocess.check_output([BINARY, "migrate", "--print", dialect], env={}, text=True)


def carries_a_message(world, kind, script):
    warehouse = Warehouse(world, database="migrate = false")
    kind(warehouse, [sys.executable, ROOT / "examples/python" / script]).start(poll_seconds=5)
    warehouse.order("EVT-47", "SKU-47", 7)
    warehouse.wait("EVT-47", "done")
    assert warehouse.published_json() == [{"reservation": "EVT-47", "sku": "SKU-47", "units": 7, "result": "reserved"}]


@pytest.mark.parametrize("engine", ["mariadb", "mysql"])
def test_through_the_mariadb_client(world):
    subprocess.run([ROOT / "scripts/install", "debian", "mariadb-client"], check=True)
    url = urlsplit(world.database_url)
    login = [f"--host={url.hostname}", f"--port={url.port}", f"--user={url.username}", f"--password={url.password}"]
    subprocess.run(["mariadb", "--no-defaults", *login, url.path[1:]], input=printed("mysql"), text=True, check=True)
    carries_a_message(world, MysqlWorker, "worker_mysql.py")


@pytest.mark.parametrize("engine", ["sqlite"])
def test_through_executescript(world):
    world.db.executescript(printed("sqlite"))
    carries_a_message(world, SqliteWorker, "worker_sqlite.py")
