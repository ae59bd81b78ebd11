"""Each way to get the binary builds from its own files alone, and the result needs none of them to run."""

import shlex
import shutil
import subprocess
import tarfile

import pytest
from world import ROOT, Sidecar, get, until

TARGET = ROOT / "target" / "packaging"


def run(*command, cwd):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as one commit, so that changes are tested before they are committed."""
    directory = tmp_path_factory.mktemp("repository")
    listed = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT).stdout
    for name in listed.split("\0"):
        if (ROOT / name).is_file():
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, directory / name)
    run("git", "init", cwd=directory)
    run("git", "add", ".", cwd=directory)
    identity = ["-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"]
    run("git", *identity, "commit", "--message", "Snapshot", cwd=directory)
    return directory


def install(root, *arguments, cwd):
    """A debug build that reuses the dependencies' build, and never postbox's own."""
    built, copy = ROOT / "target/debug/build", TARGET / "debug/build"
    if built.exists() and not copy.exists():
        shutil.copytree(built, copy, ignore=shutil.ignore_patterns("postbox"))
    # cargo goes by modification times, and would take an archive's old files for ones that it has already built.
    shutil.rmtree(copy / "postbox", ignore_errors=True)
    quickly = ["--debug", "--config", "profile.dev.package.postbox.incremental=false", "--target-dir", TARGET]
    done = run("cargo", "install", *arguments, *quickly, "--root", root, cwd=cwd)
    assert "Compiling postbox" in done.stderr
    return root / "bin" / "postbox"


def assert_works(binary, world):
    """It installs its schema, moves a message both ways and serves its page, from a directory with only a config."""
    home = world.directory / "home"
    home.mkdir()
    (home / "postbox.toml").write_text(
        'database.url = "${DATABASE_URL}"\nbroker.url = "${AMQP_URL}"\n'
        'http.listen = "127.0.0.1:0"\nadmin.listen = "127.0.0.1:0"\n'
        f"[inbox.{world.name}]\ndeclare = {{}}\n[outbox.{world.name}]\n"
    )
    log = world.directory / "log"
    with log.open("w") as output:
        sidecar = Sidecar(world.spawn([binary, "run"], cwd=home, env=world.environment, stderr=output), log)
    until("the sidecar is healthy", lambda: get(f"{sidecar.http}/healthz")[0] == 200)
    sent = world.value("select postbox.send(%s, '{}')", world.name)
    assert until("it comes back", lambda: world.value("select message_id from postbox.inbox_messages")) == sent
    status, page = get(sidecar.admin)
    assert status == 200 and "postbox" in page


def test_from_a_package_archive(repository, world, tmp_path):
    run("cargo", "package", "--locked", "--no-verify", "--target-dir", tmp_path / "packed", cwd=repository)
    [archive] = tmp_path.glob("packed/package/*.crate")
    with tarfile.open(archive) as opened:
        source = tmp_path / archive.stem
        assert f"{source.name}/LICENSE" in opened.getnames()
    run("tar", "xf", archive, cwd=tmp_path)
    binary = install(tmp_path / "root", "--locked", "--path", source, cwd=tmp_path)
    shutil.rmtree(source)
    assert_works(binary, world)


def test_from_a_git_url(repository, world, tmp_path):
    assert_works(install(tmp_path / "root", "--locked", "--git", repository.as_uri(), "postbox", cwd=tmp_path), world)


def test_from_the_files_that_the_dockerfile_copies(repository, world, tmp_path):
    stage = (repository / "Dockerfile").read_text().split("\nFROM ")[0]
    instructions = [shlex.split(line, comments=True) for line in stage.splitlines()]
    admitted = [line[1:] for line in (repository / ".dockerignore").read_text().splitlines() if line.startswith("!")]
    source = tmp_path / "source"
    source.mkdir()
    for _, *names, destination in (words for words in instructions if words[:1] == ["COPY"]):
        for name in names:
            assert name in admitted, f".dockerignore hides {name}"
            (shutil.copytree if (repository / name).is_dir() else shutil.copy)(repository / name, source / destination)
    [command] = [words for words in instructions if words[:3] == ["RUN", "cargo", "install"]]
    binary = install(tmp_path / "root", *command[3 : command.index("--root")], cwd=source)
    shutil.rmtree(source)
    assert_works(binary, world)
