"""A real Prometheus scrapes two replicas."""

import json
import re
import socket
from urllib.error import URLError
from urllib.parse import urlencode

from monitoring import DASHBOARD, RULES, install, promtool
from world import ROOT, get, until

# The outbox feeds the inbox.
LOOP = '[inbox.orders]\nqueue = "{q}"\ndeclare = {}\n[outbox.events]\nrouting_key = "{q}"\n'


def start_prometheus(world, sidecars):
    """Returns a function that runs a query."""
    install()
    targets = {"targets": [sidecar.http.removeprefix("http://") for sidecar in sidecars]}
    job = {"job_name": "postbox", "scrape_interval": "500ms", "static_configs": [targets]}
    (world.directory / "prometheus.yml").write_text(json.dumps({"scrape_configs": [job]}))
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    flags = ["--config.file=prometheus.yml", "--storage.tsdb.path=data", f"--web.listen-address={address}"]
    world.spawn(["prometheus", *flags], cwd=world.directory)

    def is_ready():
        try:
            return get(f"http://{address}/-/ready")[0] == 200
        except URLError:
            return False

    def query(expression):
        status, body = get(f"http://{address}/api/v1/query?{urlencode({'query': expression})}")
        assert status == 200, body
        return [float(item["value"][1]) for item in json.loads(body)["data"]["result"] if item["value"][1] != "NaN"]

    until("Prometheus is ready", is_ready)
    return query


def test_the_dashboard_and_the_rules_find_their_data(world):
    query = start_prometheus(world, [world.start(LOOP), world.start(LOOP)])
    until("both are scraped", lambda: query("up") == [1, 1])
    world.db.execute("select postbox.send('events', '{}') from generate_series(1, 7)")

    def shown(target):
        return query(re.sub(r"\$(namespace|job)", ".*", target["expr"]).replace("$__rate_interval", "5m"))

    panels = [panel for panel in DASHBOARD["panels"] if panel["type"] != "row"]
    for panel in panels:
        for target in panel["targets"]:
            until(f"there is data for {target['expr']}", lambda target=target: shown(target))
    backlog = next(panel for panel in panels if panel["title"] == "Backlog")["targets"][0]
    until("the backlog shows once", lambda: shown(backlog) == query("postbox_inbox_pending_messages") == [7])
    until("all are counted", lambda: query('sum(postbox_inbox_messages_total{outcome="accepted"})') == [7])
    until("one relay is active", lambda: query("sum(postbox_outbox_active)") == [1])

    for rule in RULES:
        until(f"{rule['alert']} is quiet", lambda rule=rule: query(rule["expr"]) == [])
        for selector in re.findall(r"\w+\{.*?\}", rule["expr"]):
            until(f"{selector} exists for {rule['alert']}", lambda selector=selector: query(selector))


def test_the_metrics_follow_the_conventions_and_are_documented(world):
    url = f"{world.start(LOOP).http}/metrics"
    sampled = ["postbox_inbox_full", "postbox_outbox_held_keys", "postbox_unserved_messages"]
    until("the backlogs are sampled", lambda: all(name in get(url)[1] for name in sampled))
    text = get(url)[1]
    promtool("check", "metrics", text=text)
    documented = re.findall(r"`((?:postbox|process)_\w+)`", (ROOT / "docs/metrics.md").read_text())
    assert set(re.findall(r"^# TYPE (\w+)", text, re.MULTILINE)) == set(documented)
