"""The recipes of docs/producers.md, with messages from the real libraries."""

import gzip
import json
import re

import kombu
import pytest
from celery import Celery
from celery.contrib.testing.worker import start_worker
from cloudevents.core.bindings import rabbitmq
from cloudevents.core.v1.event import CloudEvent
from manual import code, sections
from toolchains import HERE, node, run
from world import get, until

PAGE = "producers.md"
BODY = b'{"units": 7}'


def on_queue(recipe, queue):
    return f'{recipe}queue = "{queue}"\ndeclare = {{ type = "classic" }}\n'


class Inbox:
    """A sidecar with one recipe, on the test's queue."""

    def __init__(self, world, heading):
        self.world = world
        self.sidecar = world.start(on_queue(code(PAGE, heading), world.name))

    def count(self, label):
        samples = re.findall(rf"^postbox_inbox_.*{label}.* (\d+)$", get(f"{self.sidecar.http}/metrics")[1], re.M)
        return sum(map(int, samples))

    def expect(self, columns, rows, duplicates, quarantined=()):
        """What an application claims once all the deliveries are in."""
        total = len(rows) + duplicates + len(quarantined)
        until("all are stored", lambda: self.count('(?:"accepted"|"duplicate"|quarantined_total)') == total)
        reasons = self.world.db.execute("select reason from postbox.quarantined_messages order by id")
        assert [reason for (reason,) in reasons] == list(quarantined)
        name = self.world.value("select name from postbox.status")
        with self.world.db.transaction(force_rollback=True):
            assert self.world.db.execute(f"select {columns} from postbox.claim(%s, 100)", [name]).fetchall() == rows


def test_every_recipe_loads(world):
    blocks = [code(PAGE, heading) for heading in sections(PAGE)]
    world.start("".join(on_queue(block, f"{world.name}.{number}") for number, block in enumerate(blocks)))
    names = {json.loads(line)["name"] for line in world.cli("status", "--json").stdout.splitlines()}
    assert names == {re.match(r"\[inbox\.(.+)\]", block)[1] for block in blocks}


def test_celery_retry_is_a_new_revision(world):
    inbox = Inbox(world, "Celery")
    # A real Celery worker retries the task on its own queue. The exchange copies each try to the inbox's queue.
    own = kombu.Queue(f"{world.name}.celery", kombu.Exchange(world.name, "fanout"))
    with Celery(broker=world.amqp_url, set_as_current=False) as app:
        app.conf.update(task_queues=[own], task_default_queue=own.name, worker_enable_remote_control=False)

        @app.task(name="reserve", bind=True, shared=False)
        def reserve(task, sku, units):
            if task.request.retries == 0:
                raise task.retry(countdown=0)

        world.channel.exchange_declare(world.name, "fanout", durable=True)
        world.channel.queue_bind(world.name, world.name)
        for _ in range(2):
            reserve.apply_async(["SKU-47"], {"units": 7}, task_id="EVT-47")
        with start_worker(app, perform_ping_check=False):
            inbox.expect(
                "message_id, revision, message_type, payload_json -> 0, payload_json -> 1",
                [("EVT-47", revision, "reserve", ["SKU-47"], {"units": 7}) for revision in "01"],
                duplicates=2,
            )


@pytest.mark.parametrize(
    ("mode", "encode", "data"),
    [
        ("binary", rabbitmq.to_binary_event, "payload_json"),
        ("structured", rabbitmq.to_structured_event, "payload_json -> 'data'"),
    ],
)
def test_cloudevents(world, mode, encode, data):
    inbox = Inbox(world, f"CloudEvents, {mode}")
    sent = []
    for source, units in [("/eu", 7), ("/eu", 7), ("/us", 7), ("/eu", 9)]:
        attributes = {"id": "EVT-47", "source": source, "type": "reserved", "datacontenttype": "application/json"}
        sent.append(message := encode(CloudEvent(attributes, {"units": units})))
        world.publish(message.body, headers=message.headers, content_type=message.content_type)
    assert sent[0] != sent[1], "the SDK stamps a fresh time"
    inbox.expect(
        f"message_id, source, message_type, {data}",
        [("EVT-47", source, "reserved", {"units": 7}) for source in ["/eu", "/us"]],
        duplicates=1,
        quarantined=["conflict"],
    )


def test_kombu_with_compression(world):
    inbox = Inbox(world, "kombu")
    with kombu.Connection(world.amqp_url) as connection:
        producer = connection.Producer(routing_key=world.name)
        for compression in ["gzip", "zlib", None, "bzip2"]:
            producer.publish({"event_id": "EVT-47"}, compression=compression)
        producer.publish({"units": 7}, compression="gzip", message_id="EVT-48")
        producer.publish({"units": 7})
    inbox.expect(
        "message_id, payload_json",
        [("EVT-47", {"event_id": "EVT-47"}), ("EVT-48", {"units": 7})],
        duplicates=2,
        quarantined=["undecodable", "missing_identity"],
    )


def test_pika(world):
    inbox = Inbox(world, "pika")
    for second in [1, 2]:
        world.publish(gzip.compress(BODY, mtime=second), message_id="EVT-47", content_encoding="gzip")
    world.publish(BODY)
    inbox.expect("message_id, payload_json", [("EVT-47", {"units": 7})], duplicates=1, quarantined=["missing_identity"])


def test_amqplib(world):
    inbox = Inbox(world, "amqplib")
    run(world, [*node(HERE / "node/publish.js"), world.name])
    rows = [("EVT-47", "reserved", {"units": 7})]
    inbox.expect("message_id, message_type, payload_json", rows, duplicates=1, quarantined=["missing_identity"])


def test_no_id(world):
    inbox = Inbox(world, "No id at all")
    for body in [BODY, BODY, b'{"units": 9}']:
        world.publish(body)
    inbox.expect("payload_json", [({"units": 7},), ({"units": 9},)], duplicates=1)
