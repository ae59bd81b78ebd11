"""Node and Java with their libraries, installed at first use."""

import functools
import os
import shutil
import subprocess
from pathlib import Path
from urllib.parse import urlsplit

from world import ROOT

HERE = Path(__file__).parent
JDBC = {"libpostgresql-jdbc-java": ["postgresql"]}
SPRING = {
    **JDBC,
    "libspring-jdbc-java": ["spring3-jdbc", "spring3-beans", "spring3-core", "commons-logging"],
    "libspring-transaction-java": ["spring3-transaction"],
}


def install(*packages):
    subprocess.run([ROOT / "scripts/install", "debian", *packages], check=True)


@functools.cache
def install_node(project):
    """Installs Node and the project's modules, and returns the directory of Node's programs."""
    programs = subprocess.check_output([ROOT / "scripts/install", "node"], text=True).strip()
    with_node = {**os.environ, "PATH": f"{programs}:{os.environ['PATH']}"}
    subprocess.run(["npm", "ci", "--omit=dev", "--no-audit", "--no-fund"], cwd=project, env=with_node, check=True)
    return Path(programs)


def node(script):
    """The command that runs the script."""
    return [install_node(script.parent) / "node", script]


def java(source, libraries=JDBC):
    """The command that compiles and runs the file. `libraries` are Debian packages and their jars."""
    install(*libraries, *([] if shutil.which("javac") else ["default-jdk-headless"]))
    jars = ":".join(f"/usr/share/java/{jar}.jar" for jars in libraries.values() for jar in jars)
    return ["java", "-XX:TieredStopAtLevel=1", "-cp", jars, source]


def environment(world):
    """What a client needs to find the test's database and broker."""
    url = urlsplit(world.database_url)
    jdbc = f"jdbc:postgresql://{url.hostname}:{url.port}{url.path}?user={url.username}&password={url.password}"
    return {**world.environment, "JDBC_URL": jdbc}


def run(world, command):
    program = shutil.which(command[0])
    subprocess.run([program, *command[1:]], env=environment(world), check=True, timeout=120)
