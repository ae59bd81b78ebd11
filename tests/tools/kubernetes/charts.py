"""Runs Helm on the charts."""

import functools
import json
import re
import shutil
import subprocess
from pathlib import Path

import yaml
from world import ROOT

HERE = Path(__file__).parent
APPLICATION, LIBRARY = ROOT / "helm/postbox", ROOT / "helm/postbox-sidecar"
HELM_3, HELM_4 = "3.15.1", "4.2.0"


@functools.cache
def tool(package, name):
    return Path(subprocess.check_output([ROOT / "scripts/install", "conda", package], text=True).strip()) / name


def helm(*arguments, values=None, version=HELM_4):
    command = [tool(f"kubernetes-helm={version}", "helm"), *arguments, *(["--values", "-"] if values else [])]
    return subprocess.run(command, input=json.dumps(values), capture_output=True, text=True)


def least(**postbox):
    required = {side: {"url_secret": {"name": side, "key": "url"}} for side in ("database", "broker")}
    return {"postbox": {"image": {"repository": "postbox"}, "inboxes": {"orders": {}}, **required, **postbox}}


def every():
    return yaml.safe_load((HERE / "every-value.yaml").read_text())


def on_sqlite():
    """The values that docs/deployment.md gives for SQLite."""
    block = re.search(r"^### SQLite\n.*?^```yaml\n(.*?)^```", (ROOT / "docs/deployment.md").read_text(), re.M | re.S)
    values = yaml.safe_load(block[1])
    return values | least(**values["postbox"])


def render(values, chart=APPLICATION, version=HELM_4):
    done = helm("template", "orders", chart, "--namespace", "shop", values=values, version=version)
    assert done.returncode == 0, done.stderr
    return list(yaml.safe_load_all(done.stdout))


def one(objects, kind):
    [found] = [item for item in objects if item["kind"] == kind]
    return found


def own_chart(directory):
    """A team's chart that depends on the library."""
    shutil.copytree(LIBRARY, directory / LIBRARY.name)
    chart = shutil.copytree(HERE / "orders", directory / "orders")
    done = helm("dependency", "update", "--skip-refresh", chart)
    assert done.returncode == 0, done.stderr
    return chart
