"""A test's own database, queue and sidecars, on the servers that scripts/with-servers has started."""

import contextlib
import json
import os
import secrets
import subprocess
import time
import urllib.error
import urllib.request
from pathlib import Path

import databases
import pika

ROOT = Path(__file__).resolve().parents[2]
BINARY = os.environ["POSTBOX_TEST_BINARY"]


def until(what, condition, seconds=60):
    """Returns the condition's first true value, or fails the test."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting until {what}"
        time.sleep(0.05)
    return value


def get(url):
    """The status and the body."""
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=30) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()


class Sidecar:
    """A running `postbox run`. `http` and `admin` are its base URLs."""

    def __init__(self, process, log):
        self.process, self.log = process, log
        self.http, self.admin = (until("the sidecar listens", lambda s=s: self._address(s)) for s in ("http", "admin"))

    def _address(self, section):
        assert self.process.poll() is None, self.log.read_text()
        events = (json.loads(line) for line in self.log.read_text().splitlines() if line.endswith("}"))
        return next((f"http://{event['address']}" for event in events if event.get("section") == section), None)


class World(contextlib.ExitStack):
    """`name` is unique: it names the database, and replaces {q} in a config, for queues and exchanges."""

    def __init__(self, directory, engine="postgres"):
        super().__init__()
        self.directory, self.name = directory, f"t{secrets.token_hex(6)}"
        self.engine, self.database_url = engine, databases.create(engine, self.name, directory)
        self.amqp_url = os.environ["POSTBOX_TEST_AMQP_URL"]
        self.db = self.enter_context(contextlib.closing(databases.connect(self.database_url)))
        broker = self.enter_context(pika.BlockingConnection(pika.URLParameters(f"{self.amqp_url}/%2F?heartbeat=0")))
        self.channel = broker.channel()
        self.channel.confirm_delivery()
        self.config = directory / "postbox.toml"
        self.environment = {"DATABASE_URL": self.database_url, "AMQP_URL": self.amqp_url}

    def spawn(self, command, **options):
        """Starts a process that is killed when the test ends."""
        process = self.enter_context(subprocess.Popen(command, **options))
        self.callback(process.kill)
        return process

    def start(self, sections, admin="", database=""):
        """Writes a config with these inboxes and outboxes, starts a sidecar, and waits until it is healthy."""
        self.config.write_text(
            f'[database]\nurl = "${{DATABASE_URL}}"\n{database}\n'
            '[broker]\nurl = "${AMQP_URL}"\n[http]\nlisten = "127.0.0.1:0"\n'
            f'[admin]\nlisten = "127.0.0.1:0"\n{admin}\n{sections.replace("{q}", self.name)}'
        )
        log = self.directory / f"sidecar-{secrets.token_hex(3)}.log"
        with log.open("w") as output:
            process = self.spawn([BINARY, "run", "--config", self.config], env=self.environment, stderr=output)
        sidecar = Sidecar(process, log)
        until("the sidecar is healthy", lambda: get(f"{sidecar.http}/healthz")[0] == 200)
        return sidecar

    def cli(self, *arguments):
        command = [BINARY, "--config", self.config, *arguments]
        return subprocess.run(command, env=self.environment, stdin=subprocess.DEVNULL, capture_output=True, text=True)

    def publish(self, body, queue=None, **properties):
        self.channel.basic_publish("", queue or self.name, body, pika.BasicProperties(delivery_mode=2, **properties))

    def value(self, sql, *parameters):
        row = self.db.execute(sql, parameters or None).fetchone()
        return row and row[0]
