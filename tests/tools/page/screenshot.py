"""Takes docs/page.png from a real sidecar with example traffic. Pytest collects it only when it is named:

scripts/test-tools tests/tools/page/screenshot.py
"""

import itertools
import json
import math
import socket
import time

from browsing import Visit
from playwright.sync_api import expect
from stage import deliver, work
from world import ROOT

pytest_plugins = ["browsing"]

CONFIG = """
[inbox.reservations]
queue = "{q}"
ordering_key = "json:/sku"
declare = { type = "classic" }

[inbox.shipments]
queue = "{q}-shipments"
declare = { type = "classic" }

[outbox.stock-events]
routing_key = "{q}-stock"
"""
TRAFFIC_SECONDS = 30


def make_trouble(world):
    errors = [f'LockNotAvailable: could not obtain lock on row in "stock_balance" (SKU-{n})' for n in range(47, 54)]
    errors += ["KeyError: 'warehouse'\n  File \"worker.py\", line 31, in reserve"] * 2
    for n, error in enumerate(errors, 47):
        deliver(world, [(f"EVT-{n}", {"sku": f"SKU-{n}", "units": 3})], headers={"tenantId": "acme"})
        work(world, "reject", error, inbox="reservations")
    deliver(world, [("EVT-60", {"sku": "SKU-47", "units": 1}), ("EVT-47", {"sku": "SKU-47", "units": 30})])


def run_traffic(world, page):
    numbers, began = itertools.count(100), time.monotonic()
    while (elapsed := time.monotonic() - began) < TRAFFIC_SECONDS:
        for n in itertools.islice(numbers, round(7 + 4 * math.sin(elapsed / 3))):
            for queue in (world.name, f"{world.name}-shipments"):
                world.publish(json.dumps({"sku": f"SKU-{n}"}), queue, message_id=f"EVT-{n}")
        with world.db.transaction():
            for inbox, pace in [("reservations", 5), ("shipments", 20)]:
                for (row,) in world.db.execute("select id from postbox.claim(%s, %s)", [inbox, pace]).fetchall():
                    world.db.execute("select postbox.send('stock-events', '{}'), postbox.complete(%s)", [row])
        page.wait_for_timeout(200)


def test_take_the_screenshot(world, chromium):
    world.channel.queue_declare(f"{world.name}-stock", durable=True)
    sidecar = world.start(CONFIG)
    make_trouble(world)
    # The picture shows a pod's name in place of this machine's.
    world.db.execute("update postbox.sidecars set host = 'stock-0'")
    visit = Visit(chromium, viewport={"width": 1280, "height": 720})
    page = visit.open(sidecar)
    run_traffic(world, page)
    expect(page.get_by_text("active on stock-0")).to_have_count(3)
    assert f"on {socket.gethostname()}" not in page.locator("body").inner_text()
    picture = page.screenshot()
    visit.finish()
    assert len(picture) < 200_000
    (ROOT / "docs/page.png").write_bytes(picture)
