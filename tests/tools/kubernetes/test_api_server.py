"""A real kube-apiserver judges the charts. It has no nodes, so no pod runs."""

import contextlib
import json
import secrets
import socket
import subprocess

import pytest
from charts import APPLICATION, every, helm, least, on_sqlite, one, own_chart, render, tool
from world import until


def free_ports(count):
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


class Cluster:
    def __init__(self, config):
        self.config = config

    def kubectl(self, *arguments, objects=()):
        command = [tool("kubernetes-client=1.34.3", "kubectl"), "--kubeconfig", self.config, "--namespace", "shop"]
        command += ["--cache-dir", self.config.parent / "cache", *arguments]
        return subprocess.run(command, input="\n".join(map(json.dumps, objects)), capture_output=True, text=True)

    def try_to_create(self, objects):
        options = ["--dry-run=server", "--validate=strict", "--warnings-as-errors"]
        return self.kubectl("create", *options, "--filename", "-", objects=objects)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    directory, token = tmp_path_factory.mktemp("cluster"), secrets.token_hex(16)
    etcd, api_server = tool("etcd=3.4.16", "etcd"), tool("kubernetes-server=1.34.3", "kube-apiserver")
    client, peer, port = free_ports(3)
    client, peer = f"http://127.0.0.1:{client}", f"http://127.0.0.1:{peer}"
    subprocess.run(["openssl", "genrsa", "-out", directory / "key", "2048"], check=True, capture_output=True)
    (directory / "tokens").write_text(f"{token},test,test,system:masters\n")
    server = {"server": f"https://127.0.0.1:{port}", "certificate-authority": "certs/apiserver.crt"}
    config = {
        "clusters": [{"name": "test", "cluster": server}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    made = Cluster(directory / "kubeconfig")
    made.config.write_text(json.dumps(config))
    flags = {
        etcd: f"""--data-dir=etcd --listen-client-urls={client} --advertise-client-urls={client}
            --listen-peer-urls={peer} --initial-advertise-peer-urls={peer} --initial-cluster=default={peer}""",
        api_server: f"""--etcd-servers={client} --bind-address=127.0.0.1 --advertise-address=127.0.0.1
            --secure-port={port} --endpoint-reconciler-type=none --cert-dir=certs --token-auth-file=tokens
            --authorization-mode=RBAC --service-cluster-ip-range=10.0.0.0/24 --service-account-issuer=test
            --service-account-key-file=key --service-account-signing-key-file=key""",
    }
    with contextlib.ExitStack() as stack:
        log, processes = stack.enter_context((directory / "log").open("w")), []
        for program, words in flags.items():
            processes.append(subprocess.Popen([program, *words.split()], cwd=directory, stdout=log, stderr=log))
            stack.callback(stack.enter_context(processes[-1]).kill)

        def is_ready():
            assert all(process.poll() is None for process in processes), (directory / "log").read_text()[-3000:]
            return made.kubectl("get", "--raw", "/readyz").returncode == 0

        until("the API server is ready", is_ready, seconds=120)
        labels = [f"pod-security.kubernetes.io/{mode}=restricted" for mode in ("enforce", "warn")]
        made.kubectl("create", "namespace", "shop").check_returncode()
        made.kubectl("label", "namespace", "shop", *labels).check_returncode()
        made.kubectl("create", "serviceaccount", "default").check_returncode()
        yield made


def pods(objects):
    """The level is enforced on Pods alone, which no controller makes here."""
    templates = [(item["kind"], item["spec"]["template"]) for item in objects if item["kind"] in ("Deployment", "Job")]
    return [
        {"apiVersion": "v1", "kind": "Pod", "metadata": pod["metadata"] | {"name": kind.lower()}, "spec": pod["spec"]}
        for kind, pod in templates
    ]


@pytest.mark.parametrize("shape", ["alone", "beside an app", "in a team's chart"])
def test_the_restricted_level_accepts(cluster, shape, tmp_path):
    values, chart = every(), APPLICATION
    # Their kinds belong to the Prometheus Operator, which this cluster does not have.
    del values["postbox"]["podMonitor"], values["postbox"]["prometheusRule"]
    if shape == "beside an app":
        values |= {"app": {"image": "orders", "ports": [{"containerPort": 8080}]}, "service": {"enabled": True}}
    elif shape == "in a team's chart":
        chart = own_chart(tmp_path)
    objects = render(values, chart)
    done = cluster.try_to_create(objects + pods(objects))
    assert done.returncode == 0 and done.stdout.count("pod/") == 2, done.stderr
    if shape != "alone":
        [sidecar] = one(objects, "Deployment")["spec"]["template"]["spec"]["initContainers"]
        assert sidecar["restartPolicy"] == "Always" and "readinessProbe" not in sidecar
    options = ["--kubeconfig", cluster.config, "--namespace", "shop", "--dry-run=server"]
    done = helm("install", "orders", chart, *options, values=values)
    assert done.returncode == 0, done.stderr


def test_the_restricted_level_accepts_a_shared_sqlite_volume(cluster):
    objects = render(on_sqlite())
    done = cluster.try_to_create(objects + pods(objects))
    assert done.returncode == 0 and done.stdout.count("pod/") == 1, done.stderr


def test_the_restricted_level_refuses_a_pod_that_breaks_it(cluster):
    done = cluster.try_to_create(pods(render(least(securityContext={"allowPrivilegeEscalation": True}))))
    assert done.returncode != 0 and 'violates PodSecurity "restricted' in done.stderr
