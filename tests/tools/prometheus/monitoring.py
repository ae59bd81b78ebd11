"""The alert rules, the dashboard and Prometheus's programs."""

import json
import subprocess

import yaml
from world import ROOT

RULES_FILE = ROOT / "helm/postbox-sidecar/files/alerts.yaml"
RULES = yaml.safe_load(RULES_FILE.read_text())["groups"][0]["rules"]
DASHBOARD = json.loads((RULES_FILE.parent / "dashboard.json").read_text())


def install():
    subprocess.run([ROOT / "scripts/install", "debian", "prometheus"], check=True)


def promtool(*arguments, text=""):
    install()
    done = subprocess.run(["promtool", *arguments], input=text, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
