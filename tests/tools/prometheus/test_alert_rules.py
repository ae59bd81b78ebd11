"""Each situation raises exactly the alerts that it should, beside healthy services with the same names."""

import json
import re

import pytest
from monitoring import RULES, RULES_FILE, promtool
from world import ROOT

DATABASE, CONSUMER, PUBLISHER = (f'connection_up connection="{name}"' for name in ("database", "consumer", "publisher"))
DONE, RETRIED = (f'inbox_messages_total outcome="{name}"' for name in ("done", "retried"))
PUBLISHED, REFUSED = (f'outbox_messages_total outcome="{name}"' for name in ("published", "retried"))
INBOX_AGE, OUTBOX_AGE = "inbox_oldest_due_age_seconds", "outbox_oldest_due_age_seconds"
NO_INTAKE, NO_RELAY = {"inbox_active": 0, "inbox_healthy": 0}, {"outbox_active": 0, "outbox_healthy": 0}

# A series is a number, or promtool's notation with one value a minute.
STANDBY = dict.fromkeys(["up", DATABASE, CONSUMER, PUBLISHER, "inbox_healthy", "outbox_healthy"], 1)
STANDBY |= dict.fromkeys(["inbox_active", "outbox_active", "inbox_paused", "outbox_paused"], 0)
STANDBY |= dict.fromkeys([DONE, RETRIED, PUBLISHED, REFUSED], 0)
HOLDER = STANDBY | {"inbox_active": 1, "outbox_active": 1, DONE: "0+600x70", PUBLISHED: "0+600x70"}
HOLDER |= dict.fromkeys([INBOX_AGE, OUTBOX_AGE, "inbox_full", "inbox_dead_messages", "outbox_dead_messages"], 0)


def both(changes, holder=None):
    return changes | (holder or {}), changes


# What changes in the replica that holds the leases and in the other, and the alerts after 70 minutes.
SITUATIONS = {
    "all is well": ({}, {}, []),
    "all replicas are down": (*both({"up": 0}), ["Down"]),
    "all replicas are gone": (*both({"up": "1x10 stale"}), ["Down"]),
    "one replica is down": ({}, {"up": 0}, ["ReplicaUnwell"]),
    "one replica is cut off": ({}, {DATABASE: 0} | NO_INTAKE | NO_RELAY, ["ReplicaUnwell"]),
    "a short outage": (*both({DATABASE: "1x66 0x3"}), []),
    "a database outage": (*both({DATABASE: 0} | NO_INTAKE | NO_RELAY), ["DatabaseUnreachable"]),
    "a broker outage": (
        *both({CONSUMER: 0, PUBLISHER: 0} | NO_INTAKE | NO_RELAY, {OUTBOX_AGE: 4000}),
        ["BrokerUnreachable"],
    ),
    "the holder cannot consume": (NO_INTAKE, {}, ["InboxStopped"]),
    "the exchange is missing": (*both(NO_RELAY, {OUTBOX_AGE: 4000}), ["OutboxStopped"]),
    "another workload holds the leases": ({"inbox_active": 0, "outbox_active": 0}, {}, []),
    "the application is behind": ({INBOX_AGE: 700}, {}, ["InboxBehind"]),
    "the sample changes hands": ({INBOX_AGE: "700x67 stale"}, {INBOX_AGE: "_x69 700x1"}, ["InboxBehind"]),
    "the relay is behind": ({OUTBOX_AGE: 400}, {}, ["OutboxBehind"]),
    "every attempt fails": ({DONE: 0, RETRIED: "0+60x70"}, {}, ["InboxFailing"]),
    "some attempts fail": ({RETRIED: "0+60x70"}, {}, []),
    "one message fails in a quiet inbox": ({DONE: 0, RETRIED: "0+1x70"}, {}, []),
    "every publish is returned": ({PUBLISHED: 0, REFUSED: "0+60x70"}, {}, ["OutboxFailing"]),
    "the inbox is full": (*both(NO_INTAKE, {"inbox_full": 1}), ["InboxFull"]),
    "messages wait for an operator": (
        {"inbox_dead_messages": 1, "outbox_dead_messages": 1, "inbox_quarantined_messages": 1, "unserved_messages": 1},
        {},
        ["InboxDead", "OutboxDead", "Quarantine", "Unserved"],
    ),
    "the inbox is paused": (*both({"inbox_paused": 1, "inbox_active": 0}, {INBOX_AGE: 4000}), ["Paused"]),
    "the outbox is paused": (*both({"outbox_paused": 1, "outbox_active": 0}, {OUTBOX_AGE: 4000}), ["Paused"]),
}


def series(namespace, job, replicas):
    for instance, replica in enumerate(replicas):
        for key, values in replica.items():
            name, *labels = key.split()
            labels += [f'{side}="orders"' for side in ("inbox", "outbox") if name.startswith(side)]
            labels += [f'namespace="{namespace}"', f'job="{job}"', f'instance="{instance}"']
            name = name if name == "up" else f"postbox_{name}"
            values = values if isinstance(values, str) else f"{values}x70"
            yield {"series": f"{name}{{{', '.join(labels)}}}", "values": values}


@pytest.mark.parametrize("situation", SITUATIONS)
def test_alerts(situation, tmp_path):
    holder, other, alerts = SITUATIONS[situation]
    given = list(series("shop", "a-postbox", [HOLDER | holder, STANDBY | other]))
    # Only rules that the chart has narrowed can miss one service among others.
    gone = situation == "all replicas are gone"
    for neighbour in [] if gone else [("shop", "b-postbox"), ("depot", "a-postbox")]:
        given += series(*neighbour, [HOLDER, STANDBY])
    service = "" if gone else ', namespace="shop", job="a-postbox"'
    check = {
        "expr": 'count by (alertname, namespace, job) (ALERTS{alertstate="firing"})',
        "eval_time": "70m",
        "exp_samples": [{"labels": f'{{alertname="Postbox{name}"{service}}}', "value": 1} for name in alerts],
    }
    test = {"interval": "1m", "input_series": given, "promql_expr_test": [check]}
    (tmp_path / "test.yaml").write_text(json.dumps({"rule_files": [str(RULES_FILE)], "tests": [test]}))
    promtool("test", "rules", tmp_path / "test.yaml")


def test_every_alert_has_a_situation_and_a_runbook_section():
    names = [rule["alert"] for rule in RULES]
    assert {f"Postbox{name}" for *_, alerts in SITUATIONS.values() for name in alerts} == set(names)
    assert re.findall(r"^### (\w+)$", (ROOT / "docs/alerts.md").read_text(), re.MULTILINE) == names
