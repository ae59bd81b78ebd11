"""What the charts make of their values."""

import re

import pytest
from charts import APPLICATION, HELM_3, HELM_4, LIBRARY, every, helm, least, one, render
from world import ROOT


@pytest.mark.parametrize("version", [HELM_3, HELM_4])
def test_lint(version):
    for chart, values in [(LIBRARY, None), (APPLICATION, least()), (APPLICATION, every())]:
        done = helm("lint", "--strict", chart, values=values, version=version)
        assert done.returncode == 0, done.stdout


@pytest.mark.parametrize(
    ("values", "complaint"),
    [
        (least() | {"replica": 2}, "replica"),
        (least(inbox={"orders": {}}), "inbox"),
        (least(inboxes={"orders": {"max_pendng": 5}}), "max_pendng"),
        (least(inboxes={"orders": {"retry": {"attempts": 5}}}), "attempts"),
        (least(inboxes={"orders": {"claim_timeout": 30}}), "claim_timeout"),
        (least(inboxes={"orders": {"max_pending": 2**53 + 1}}), "max_pending"),
        (least(inboxes={"orders": {}, "bare": None}), "bare"),
        (least(outboxes={"events": {"exchang": "x"}}), "exchang"),
        (least(inboxes={}), "nothing to do"),
        (least(image={}), "image.repository is required"),
        (least(broker={}), "broker needs a url_secret"),
        (least(broker={"url": "amqp://user:password@rabbit"}), "broker/url"),
        (least(database={"url": "mysql://user:password@mysql/orders"}), "database/url"),
        (least(database={"url": "sqlite:///data/app.db"}), "SQLite needs postbox.volumeMounts"),
        (least(database={"url": "sqlite:///data/app.db"}, migration={"enabled": True}), "not for SQLite"),
        (least(volumeMounts=[{"name": "data"}]), "mountPath"),
        (least(admin={"listen": "0.0.0.0:9465"}), "token_secret"),
        (least(prometheusRule={"enabled": True, "disabled": ["PostboxDwn"]}), "no alert PostboxDwn"),
    ],
)
def test_wrong_values_are_refused_by_name(values, complaint):
    done = helm("template", APPLICATION, values=values)
    assert done.returncode != 0 and complaint in done.stderr, done.stderr


@pytest.mark.parametrize("scheme", ["postgres", "mysql", "mariadb"])
def test_a_url_without_a_password_reaches_the_config(scheme):
    url = f"{scheme}://orders@database/orders"
    assert f'url = "{url}"' in one(render(least(database={"url": url})), "ConfigMap")["data"]["postbox.toml"]


def test_only_a_changed_config_replaces_the_pods():
    def pod(**postbox):
        return one(render(least(**postbox)), "Deployment")["spec"]["template"]

    assert pod() == pod(dashboard={"enabled": True})
    assert pod() != pod(inboxes={"orders": {"prefetch": 10}})


def test_the_rest_is_opt_in():
    assert sorted(item["kind"] for item in render(least())) == ["ConfigMap", "Deployment"]


def test_the_monitor_and_the_rules_select_this_release():
    objects = render(every())
    pod, monitor = one(objects, "Deployment")["spec"]["template"], one(objects, "PodMonitor")["spec"]
    labels, [container] = pod["metadata"]["labels"], pod["spec"]["containers"]
    assert monitor["selector"]["matchLabels"].items() <= labels.items()
    assert monitor["podMetricsEndpoints"][0]["port"] == container["ports"][0]["name"]
    rules = one(objects, "PrometheusRule")["spec"]["groups"][0]["rules"]
    assert len(rules) == (LIBRARY / "files/alerts.yaml").read_text().count("- alert:") - 1
    for rule in rules:
        for selector in re.findall(r"\{(.*?)\}", rule["expr"]):
            assert selector.startswith(f'namespace="shop", job="{labels[monitor["jobLabel"]]}"')
        assert rule["labels"]["team"] == "stock"
        assert rule["annotations"]["runbook_url"].endswith(f"#{rule['alert'].lower()}")


def test_the_default_tag_is_the_crates_version():
    version = re.search(r'^version = "(.*)"', (ROOT / "Cargo.toml").read_text(), re.MULTILINE)[1]
    [container] = one(render(least()), "Deployment")["spec"]["template"]["spec"]["containers"]
    assert container["image"] == f"postbox:{version}"
