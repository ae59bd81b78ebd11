"""A new database of each kind. For MySQL and SQLite, a connection takes SQL as the tests write it for psycopg."""

import functools
import os
import sqlite3
import subprocess
from pathlib import Path
from urllib.parse import urlsplit

import psycopg
import pymysql
from pymysql.constants import CLIENT


@functools.cache
def server(engine):
    """Its URL. scripts/with-servers starts one, and afterwards also ends those that are started here."""
    if engine == os.environ["POSTBOX_DATABASE"]:
        return os.environ["POSTBOX_TEST_DATABASE_URL"]
    script, directory = Path(__file__).resolve().parents[2] / "scripts/server", os.environ["POSTBOX_TEST_DIR"]
    return subprocess.check_output([script, "start", engine, f"{directory}/{engine}"], text=True).strip()


def create(engine, name, directory):
    """Returns its URL."""
    if engine == "sqlite":
        (directory / f"{name}.db").touch()
        return f"sqlite://{directory}/{name}.db"
    admin = connect(server(engine))
    admin.execute(f"create database {name}")
    admin.close()
    return f"{server(engine).rsplit('/', 1)[0]}/{name}"


def connect(url):
    """In autocommit."""
    parts = urlsplit(url)
    if parts.scheme == "postgres":
        return psycopg.connect(url, autocommit=True)
    return {"mysql": Mysql, "sqlite": Sqlite}[parts.scheme](parts)


class Mysql:
    def __init__(self, url):
        login = {"host": url.hostname, "port": url.port, "user": url.username, "password": url.password}
        flags = CLIENT.MULTI_STATEMENTS
        self.connection = pymysql.connect(**login, database=url.path[1:], autocommit=True, client_flag=flags)
        self.close = self.connection.close

    def execute(self, sql, parameters=None):
        cursor = self.connection.cursor()
        cursor.execute(sql.replace("postbox.", "postbox_"), parameters)
        return cursor

    def executescript(self, sql):
        with self.connection.cursor() as cursor:
            cursor.execute(sql)


class Sqlite:
    def __init__(self, url):
        self.connection = sqlite3.connect(url.path, isolation_level=None, timeout=20)
        self.connection.execute("pragma foreign_keys = on")
        self.close, self.executescript = self.connection.close, self.connection.executescript

    def execute(self, sql, parameters=None):
        return self.connection.execute(sql.replace("postbox.", "postbox_").replace("%s", "?"), parameters or ())
