"""What can be shown of compose.yaml without a container engine."""

import json
import re
import subprocess
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from world import BINARY, ROOT, Sidecar, get, until


@pytest.fixture(scope="module")
def services():
    installed = subprocess.check_output([ROOT / "scripts/install", "conda", "docker-compose=5.5.1"], text=True)
    compose = next(path for path in Path(installed.strip()).parent.rglob("docker-compose") if path.is_file())
    printed = subprocess.check_output([compose, "--file", ROOT / "compose.yaml", "config", "--format", "json"])
    return json.loads(printed)["services"]


def test_ports_are_published_on_loopback_only(services):
    assert {port.get("host_ip") for service in services.values() for port in service["ports"]} == {"127.0.0.1"}


def test_the_urls_match_the_servers(services):
    database, broker = (urlsplit(services["postbox"]["environment"][name]) for name in ("DATABASE_URL", "AMQP_URL"))
    postgres, rabbitmq = (services[url.hostname]["environment"] for url in (database, broker))
    assert (database.username, database.password) == (postgres["POSTGRES_USER"], postgres["POSTGRES_PASSWORD"])
    assert database.path == f"/{postgres['POSTGRES_USER']}"
    assert (broker.username, broker.password) == (rabbitmq["RABBITMQ_DEFAULT_USER"], rabbitmq["RABBITMQ_DEFAULT_PASS"])


def test_its_config_runs_the_binary(services, world):
    [volume] = services["postbox"]["volumes"]
    assert f"ENV POSTBOX_CONFIG={volume['target']}\n" in (ROOT / "Dockerfile").read_text()
    config, everywhere = Path(volume["source"]).read_text(), r"0\.0\.0\.0:(\d+)"
    assert re.findall(everywhere, config) == [str(port["target"]) for port in services["postbox"]["ports"]]

    world.config.write_text(re.sub(everywhere, "127.0.0.1:0", config).replace("greetings", world.name))
    log, environment = world.directory / "log", services["postbox"]["environment"] | world.environment
    with log.open("w") as output:
        process = world.spawn([BINARY, "run", "--config", world.config], env=environment, stderr=output)
    sidecar = Sidecar(process, log)
    until("the sidecar is healthy", lambda: get(f"{sidecar.http}/healthz")[0] == 200)
    sent = world.value("select postbox.send(%s, '{}')", world.name)
    assert until("it comes back", lambda: world.value("select message_id from postbox.inbox_messages")) == sent
