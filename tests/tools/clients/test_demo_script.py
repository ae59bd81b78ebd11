"""scripts/demo as a user runs it, with servers of its own."""

import os
import re
import shlex
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest
from world import ROOT, get, until

STORY = [
    r"Stock: SKU-47 has 19, SKU-90 has 5",
    r'EVT-47 reserves 7 .*\n.* done: .*"reserved".*\n +SKU-47 has 12,',
    r"EVT-47 reserves 7 .*\n.* a duplicate: .* 1 row .*\n +SKU-47 has 12,",
    r"EVT-47 reserves 9 .*\n.* quarantined as a conflict.*\n +SKU-47 has 12,",
    r'EVT-48 reserves 40 .*\n.* done: .*"refused".*\n +SKU-47 has 12,',
    r"EVT-49 reserves -3 .*\n.* dead after 3 attempts.*\n +SKU-47 has 12, SKU-90 has 5",
    r"own inbox\n  EVT-47: 7 of SKU-47 reserved\n  EVT-48: 40 of SKU-47 refused\n\n",
    r"postbox status\n.*\n  inbox +reservations +0 +- +1 +1 ",
    r"postbox list dead\n.*\n.* EVT-49 .*units_are_positive",
    r"postbox list quarantine\n.*\n.* EVT-47 .*conflict",
]


@pytest.fixture
def start_demo(tmp_path):
    """Starts the demo in a process group of its own, as a shell would, and returns it with a reader of its output."""
    started, log = [], tmp_path / "output"

    def start(*arguments):
        with log.open("w") as output:
            variables = {**os.environ, "DEMO_UNDER_TEST": str(tmp_path)}
            command = [ROOT / "scripts/demo", *arguments]
            started.append(subprocess.Popen(command, stdout=output, env=variables, process_group=0))
        return started[-1], log.read_text

    yield start
    for demo in started:
        if demo.poll() is None:
            os.killpg(demo.pid, signal.SIGINT)
            demo.wait(60)


def survivors(tmp_path):
    """The processes that the demo started: they have inherited its environment."""
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if f"DEMO_UNDER_TEST={tmp_path}\0".encode() in (process / "environ").read_bytes():
                found.append((process / "cmdline").read_bytes())
    return found


@pytest.mark.parametrize(
    ("arguments", "name"),
    [([], "SQLite"), (["postgres"], "PostgreSQL"), (["mysql"], "MySQL"), (["mariadb"], "MariaDB")],
)
def test_demo_tells_what_became_of_each_message(start_demo, tmp_path, arguments, name):
    demo, output = start_demo(*arguments)
    assert demo.wait(1200) == 0, output()
    assert f"its own {name} database" in output()
    for line in STORY:
        assert re.search(line, output()), output()
    until("its processes have ended", lambda: not survivors(tmp_path), seconds=10)


@pytest.mark.parametrize(
    ("send", "number", "arguments"),
    [(os.killpg, signal.SIGINT, []), (os.kill, signal.SIGTERM, ["postgres"]), (os.killpg, signal.SIGINT, ["mysql"])],
    ids=["ctrl-c", "kill-postgres", "ctrl-c-mysql"],
)
def test_demo_stays_until_it_is_stopped(start_demo, tmp_path, send, number, arguments):
    demo, output = start_demo(*arguments, "--stay")
    until("it invites", lambda: "Ctrl-C" in output() or demo.poll() is not None, seconds=1200)
    assert get(re.search(r"page: +(\S+)", output())[1])[0] == 200
    command = shlex.split(re.search(r"terminal: +(.+)", output())[1])
    assert "conflict" in subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert any(b"warehouse/postbox.toml" in process for process in survivors(tmp_path))

    send(demo.pid, number)
    demo.wait(60)
    until("its processes have ended", lambda: not survivors(tmp_path), seconds=10)
    assert not Path(command[2]).parents[1].exists()
