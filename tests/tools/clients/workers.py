"""An example worker's process: how to see that it waits, and how to cut it off, on each database."""

import os
import sqlite3
from contextlib import closing
from pathlib import Path
from urllib.parse import urlsplit

import databases
import psycopg
from toolchains import environment
from world import until


class Worker:
    def __init__(self, warehouse, command):
        self.world, self.sidecar, self.command = warehouse.world, warehouse.sidecar, command
        self.log = self.world.directory / "worker.log"
        self.variables = {**self.world.environment, "PATH": os.environ["PATH"], "SIDECAR_URL": self.sidecar.http}

    def start(self, poll_seconds):
        """Returns once it has found the inbox empty."""
        self.variables["POLL_SECONDS"] = str(poll_seconds)
        self.spawn()
        self.idle()

    def spawn(self):
        with self.log.open("a") as log:
            self.process = self.world.spawn(self.command, env=self.variables, stderr=log)

    def idle(self):
        def waits():
            assert self.process.poll() is None, self.log.read_text()
            if self.sidecar.process.poll() is not None:
                return "polling without the sidecar" in self.log.read_text()
            # Nothing else keeps a connection to the sidecar's port. 01 is ESTABLISHED.
            return f":{urlsplit(self.sidecar.http).port:04X} 01 " in Path("/proc/net/tcp").read_text()

        until("the worker waits", waits, seconds=30)


class PostgresWorker(Worker):
    SESSIONS = "from pg_stat_activity where datname = current_database() and application_name = 'worker'"

    def __init__(self, warehouse, command):
        super().__init__(warehouse, command)
        self.variables |= environment(self.world)
        self.variables["DATABASE_URL"] += "?application_name=worker"
        self.variables["JDBC_URL"] += "&ApplicationName=worker"

    def idle(self, other_than=0):
        sql = f"select pid {self.SESSIONS} and state = 'idle' and query ilike 'commit' and pid <> %s"
        return until("the worker waits", lambda: self.world.value(sql, other_than), seconds=30)

    def cut_off_while_idle(self):
        waiting = self.idle()
        self.world.value("select pg_terminate_backend(%s)", waiting)
        self.idle(other_than=waiting)

    def cut_off_halfway(self, order):
        with psycopg.connect(self.world.database_url) as blocker:
            blocker.execute("lock table reservations")
            order()
            terminate = f"select pg_terminate_backend(pid, 10000) {self.SESSIONS} and wait_event_type = 'Lock'"
            until("the worker is ended halfway through a message", lambda: self.world.value(terminate))


class MysqlWorker(Worker):
    """It has a login of its own, with its own tables and what `migrate --grant` gives."""

    def __init__(self, warehouse, command):
        super().__init__(warehouse, command)
        world, url = self.world, urlsplit(self.world.database_url)
        world.db.execute(f"create user {world.name} identified by 'p@ss'")
        for table in ("stock", "reservations"):
            world.db.execute(f"grant select, insert, update on {table} to {world.name}")
        granted = world.cli("migrate", "--grant", world.name)
        assert granted.returncode == 0, granted.stderr
        self.variables["DATABASE_URL"] = f"mysql://{world.name}:p%40ss@{url.hostname}:{url.port}{url.path}"

    def kill_session(self, condition):
        sql = f"select id from information_schema.processlist where user = '{self.world.name}' and {condition}"
        session = until(f"the worker's {condition}", lambda: self.world.value(sql), seconds=30)
        self.world.db.execute(f"kill {session}")

    def cut_off_while_idle(self):
        self.idle()
        self.kill_session("command = 'Sleep'")

    def cut_off_halfway(self, order):
        with closing(databases.connect(self.world.database_url)) as blocker:
            blocker.execute("lock tables reservations write")
            order()
            self.kill_session("state = 'Waiting for table metadata lock'")


class SqliteWorker(Worker):
    """A file has no connection to lose, so the process is killed and started again."""

    def kill(self):
        self.process.kill()
        self.process.wait()

    def cut_off_while_idle(self):
        self.idle()
        self.kill()
        self.spawn()

    def cut_off_halfway(self, order):
        endless = "with recursive ones (n) as (select 1 union all select n from ones) select count(*) from ones"
        self.world.db.execute(f"create trigger stall before insert on reservations begin select ({endless}); end")
        order()
        until("the worker is halfway through a message", self.keeps_the_file_locked)
        self.kill()
        self.world.db.execute("drop trigger stall")
        self.spawn()

    def keeps_the_file_locked(self):
        with closing(sqlite3.connect(urlsplit(self.world.database_url).path, timeout=1)) as db:
            try:
                db.execute("begin immediate")
            except sqlite3.OperationalError as error:
                return error.sqlite_errorname == "SQLITE_BUSY"
        return False
