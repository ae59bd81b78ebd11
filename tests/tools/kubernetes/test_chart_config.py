"""The real binary runs with the files, the arguments and the environment that a pod would give it."""

import sqlite3
import subprocess
import tomllib
from contextlib import closing

import pytest
from charts import HELM_3, HELM_4, every, on_sqlite, one, render
from world import BINARY, Sidecar, get, until


def as_kubelet(objects, kind, secrets, directory):
    """Lays out the volume of the Deployment or the Job. Returns its container, command and environment."""
    pod = one(objects, kind)["spec"]["template"]["spec"]
    [container], volume = pod.get("initContainers", pod["containers"]), pod["volumes"][0]
    maps = {item["metadata"]["name"]: item["data"] for item in objects if item["kind"] == "ConfigMap"}
    directory.mkdir()
    for source in volume["projected"]["sources"]:
        if secret := source.get("secret"):
            files = {item["path"]: secrets[secret["name"], item["key"]] for item in secret["items"]}
        else:
            files = maps[source["configMap"]["name"]]
        for name, text in files.items():
            (directory / name).write_text(text)
    mount = container["volumeMounts"][0]["mountPath"]
    environment = {item["name"]: item["value"].replace(mount, str(directory)) for item in container["env"]}
    return container, [BINARY, *container["args"]], environment


@pytest.mark.parametrize("version", [HELM_3, HELM_4])
def test_the_toml_holds_the_values_with_their_types(version):
    values = every()["postbox"]
    [text] = [
        item["data"]["postbox.toml"]
        for item in render(every(), version=version)
        if (item["kind"], item["metadata"]["name"]) == ("ConfigMap", "orders-postbox")
    ]
    config = tomllib.loads(text, parse_float=lambda number: pytest.fail(f"{number} is not an integer"))
    assert (config["inbox"], config["outbox"]) == (values["inboxes"], values["outboxes"])
    assert config["database"]["migrate"] is False


def test_the_job_migrates_and_the_sidecar_runs_with_its_own_login(world, tmp_path):
    application, role = f"{world.name}_app", f"{world.name}_postbox"
    world.db.execute(f"create role {application}; create role {role} login password 'from a file'")
    values = every()
    postbox = values["postbox"]
    del postbox["database"]["tls"]
    postbox["broker"] = {"url_secret": {"name": "broker", "key": "url"}}
    postbox["http"]["listen"] = postbox["admin"]["listen"] = "127.0.0.1:0"
    postbox["env"] = [{"name": "QUEUE", "value": world.name}]
    postbox["migration"] |= {"grant": [application], "grantSidecar": [role]}
    secrets = {
        ("owner", "url"): world.database_url,
        ("database", "url"): f"postgres://{role}@{world.database_url.split('@')[1]}",
        ("database", "password"): "from a file",
        ("broker", "url"): world.amqp_url,
        ("admin", "token"): "sixteen-characters",
    }
    objects = render(values)

    hooks = [item for item in objects if "helm.sh/hook" in item["metadata"].get("annotations", {})]
    _, command, environment = as_kubelet(hooks, "Job", secrets, tmp_path / "job")
    subprocess.run(command, env=environment, check=True)
    assert world.value("select has_schema_privilege(%s, 'postbox', 'usage')", application)

    container, command, environment = as_kubelet(objects, "Deployment", secrets, tmp_path / "pod")
    with (tmp_path / "log").open("w") as log:
        sidecar = Sidecar(world.spawn(command, env=environment, stderr=log), tmp_path / "log")
    until("the sidecar is healthy", lambda: get(f"{sidecar.http}/healthz")[0] == 200)
    for probe in ("startupProbe", "livenessProbe"):
        assert get(sidecar.http + container[probe]["httpGet"]["path"]) == (200, "ok\n")
    assert world.value("select max_pending from postbox.inboxes") == 2**53 - 1
    assert "stock.reservations" in subprocess.check_output([BINARY, "status"], env=environment, text=True)


@pytest.mark.parametrize("version", [HELM_3, HELM_4])
def test_the_sidecar_shares_the_applications_sqlite_volume(world, tmp_path, version):
    values = on_sqlite()
    values["postbox"] |= {"http": {"listen": "127.0.0.1:0"}, "admin": {"listen": "127.0.0.1:0"}}
    values["postbox"]["inboxes"] = {"orders": {"queue": world.name, "declare": {"type": "classic"}}}
    objects = render(values, version=version)
    deployment = one(objects, "Deployment")["spec"]
    pod, secrets = deployment["template"]["spec"], {("broker", "url"): world.amqp_url}
    container, command, environment = as_kubelet(objects, "Deployment", secrets, tmp_path / "pod")
    [_, mount], [app] = container["volumeMounts"], pod["containers"]
    assert [mount] == app["volumeMounts"] and not mount.get("readOnly") and mount["name"] == pod["volumes"][1]["name"]
    assert container["securityContext"]["readOnlyRootFilesystem"] and deployment["strategy"] == {"type": "Recreate"}

    volume, config = tmp_path / "volume", tmp_path / "pod/postbox.toml"
    volume.mkdir()
    config.write_text(config.read_text().replace(f"sqlite://{mount['mountPath']}/", f"sqlite://{volume}/"))
    assert str(volume) in config.read_text()
    with (tmp_path / "log").open("w") as log:
        sidecar = Sidecar(world.spawn(command, env=environment, stderr=log), tmp_path / "log")
    until("the sidecar is healthy", lambda: get(f"{sidecar.http}/healthz")[0] == 200)
    world.publish("{}", message_id="EVT-47")
    with closing(sqlite3.connect(volume / "app.db")) as db:
        stored = until("it is stored", lambda: db.execute("select message_id from postbox_inbox_messages").fetchall())
    assert stored == [("EVT-47",)]
    assert sorted(file.name for file in volume.iterdir()) == ["app.db", "app.db-shm", "app.db-wal"]


def test_the_binary_finds_the_tls_files(tmp_path):
    """`check` would go on to connect, so a wrong key stops it once it has read the rest."""
    files = [(name, key) for name in ("database-tls", "broker-tls") for key in ("ca.crt", "tls.crt", "tls.key")]
    files += [("database", "password"), ("broker", "password"), ("admin", "token")]
    secrets = dict.fromkeys(files, "sixteen-characters") | {("database", "url"): "postgres://127.0.0.1/orders"}
    _, _, environment = as_kubelet(render(every()), "Deployment", secrets, tmp_path / "pod")
    with (tmp_path / "pod/postbox.toml").open("a") as config:
        config.write("\nwrong = 1\n")
    done = subprocess.run([BINARY, "check"], env=environment, capture_output=True, text=True)
    [problem] = done.stderr.splitlines()
    assert "unknown key `outbox.events.wrong`" in problem
