"""PostgreSQL, which keeps its port and its data across restarts, and PgBouncer. Every method blocks."""

import os
import pwd
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from reach_mq.local.daemon import Daemon, listening
from tests.support.ports import free_port
from tests.support.servers import CACHE, Server, program
from tests.support.tether import tether
from tests.support.waiting import eventually_sync

POSTGRES_VERSION = "18"
# PostgreSQL refuses to run as root. Root's tests run it as `nobody`, who cannot read root's home or tmp_path.
IS_ROOT = os.geteuid() == 0
CACHE_FOR_ALL_USERS = Path("/var/cache/reach-mq-tests")
BECOME_USER = """
import os, sys
uid, gid, *command = sys.argv[1:]
os.setgroups([])
os.setgid(int(gid))
os.setuid(int(uid))
os.execv(command[0], command)
"""
WHO_MAY_CONNECT = """
host all postgres 127.0.0.1/32 trust
host replication postgres 127.0.0.1/32 trust
host all all 127.0.0.1/32 scram-sha-256
"""
PGBOUNCER_SETTINGS = """
[databases]
* = host=127.0.0.1 port={server} user=postgres
[pgbouncer]
listen_addr = 127.0.0.1
listen_port = {port}
unix_socket_dir =
auth_type = any
pool_mode = transaction
default_pool_size = {size}
server_round_robin = 1
"""


def _as_the_servers_user(*command):
    if not IS_ROOT:
        return command
    nobody = pwd.getpwnam("nobody")
    return [sys.executable, "-I", "-c", BECOME_USER, str(nobody.pw_uid), str(nobody.pw_gid), *command]


def _folder_of_the_servers_user():
    folder = tempfile.mkdtemp(prefix="reach-postgres-")
    if IS_ROOT:
        shutil.chown(folder, "nobody")
    return folder


class Postgres(Server):
    """`folder` gets the log. `settings` are as in postgresql.conf, such as `{"max_connections": 20}`.

    With `standby_of` it begins as a copy of that server, and follows it. Every user but `postgres` needs a password.
    """

    def __init__(self, folder, settings=None, *, standby_of=None):
        self.standby_of = standby_of
        self.prefix = program("postgresql", POSTGRES_VERSION, CACHE_FOR_ALL_USERS if IS_ROOT else CACHE)
        self.daemon = Daemon(Path(folder), "postgres")
        self.port = free_port()
        self.url = self.url_of("postgres")
        self.settings = {
            "listen_addresses": "127.0.0.1",
            "port": self.port,
            "unix_socket_directories": "",
            "fsync": "off",  # No test cuts the power.
            **(settings or {}),
        }
        self._data = None

    @property
    def pid(self):
        process = self.daemon.process
        return process and process.pid

    def url_of(self, database, user="postgres"):
        return f"postgresql://{user}@127.0.0.1:{self.port}/{database}"

    def start(self):
        if not self._data:
            self._create_cluster()
        if not self.pid:
            options = [f"--{name}={value}" for name, value in self.settings.items()]
            self.daemon.start(self._command("postgres", "-D", self._data, *options), {"LC_ALL": "C"})
            tether(self.pid)
        self.daemon.wait_until(self._answers)
        return self

    def stop(self):
        self._end(signal.SIGINT)  # After SIGTERM it would wait for its clients to leave.

    def kill(self):
        """The next start recovers as after a crash. SIGKILL would also leave its shared memory behind."""
        self._end(signal.SIGQUIT)

    def promote(self):
        assert self.sql("SELECT pg_promote()") == [(True,)]

    def wait_for_its_standby(self):
        """From now on, a commit returns only once a standby has it."""
        self.sql("ALTER SYSTEM SET synchronous_standby_names = '*'")
        self.sql("SELECT pg_reload_conf()")
        eventually_sync(lambda: self.sql("SELECT 1 FROM pg_stat_replication WHERE sync_state = 'sync'"))

    def create_user(self, password="secret"):
        """Gives the name of one who has no rights."""
        name = f"u{secrets.token_hex(5)}"
        self.sql(f"CREATE USER {name} PASSWORD '{password}'")
        return name

    def close(self):
        self.kill()
        if self._data:
            shutil.rmtree(self._data)
            self._data = None

    def sql(self, statement, *values, database="postgres"):
        """Run one statement on a connection of its own, and give its rows, if it has any."""
        import psycopg  # The benchmarks import this package where there is no psycopg.

        with psycopg.connect(self.url_of(database), autocommit=True, connect_timeout=30) as connection:
            cursor = connection.execute(statement, values or None)
            return cursor.fetchall() if cursor.description else None

    def create_database(self):
        """Gives the name of a new, empty one."""
        name = f"t{secrets.token_hex(5)}"
        self.sql(f"CREATE DATABASE {name}")
        return name

    def connections(self, database):
        """The process ids that serve its clients."""
        query = "SELECT pid FROM pg_stat_activity WHERE datname = %s AND backend_type = 'client backend'"
        return {pid for (pid,) in self.sql(query, database)}

    def drop_connections(self, database):
        """Returns when they are gone, and gives how many there were."""
        dropped = self.connections(database)
        self.sql("SELECT pg_terminate_backend(pid) FROM unnest(%s::int[]) AS pid", list(dropped))
        eventually_sync(lambda: not dropped & self.connections(database))
        return len(dropped)

    def _create_cluster(self):
        self._data = _folder_of_the_servers_user()
        if self.standby_of:
            options = ["--dbname", self.standby_of.url, "--write-recovery-conf", "--checkpoint=fast"]
            self._run("pg_basebackup", "-D", self._data, "--no-sync", *options)
            settings = Path(self._data, "postgresql.auto.conf")
            # It has no standby of its own to wait for, once it is promoted.
            settings.write_text(settings.read_text() + "synchronous_standby_names = ''\n")
        else:
            options = ["--username=postgres", "--auth=trust", "--encoding=UTF8", "--no-locale", "--no-sync"]
            self._run("initdb", "-D", self._data, *options)
            Path(self._data, "pg_hba.conf").write_text(WHO_MAY_CONNECT)

    def _run(self, *command):
        done = subprocess.run(
            self._command(*command), env={}, cwd=self._data, capture_output=True, text=True, timeout=600
        )
        assert done.returncode == 0, done.stdout + done.stderr

    def _command(self, name, *arguments):
        return _as_the_servers_user(self.prefix / "bin" / name, *arguments)

    def _answers(self):
        import psycopg

        try:
            return self.sql("SELECT 1")
        except psycopg.OperationalError:
            return False

    def _end(self, number):
        if process := self.daemon.process:
            process.send_signal(number)
            eventually_sync(lambda: not self.pid, timeout=60)
        self.daemon.stop(grace=0)


class PgBouncer(Server):
    """In transaction mode, with `size` connections to the server, which its clients get in turn."""

    def __init__(self, folder, server, size=2):
        self.program = shutil.which("pgbouncer", path=f"{os.environ['PATH']}:/usr/sbin")
        if not self.program:
            import pytest

            (pytest.fail if os.environ.get("CI") else pytest.skip)("It needs `pgbouncer`.")
        self.daemon, self.port = Daemon(Path(folder), "pgbouncer"), free_port()
        self._settings = Path(_folder_of_the_servers_user(), "pgbouncer.ini")
        self._settings.write_text(PGBOUNCER_SETTINGS.format(server=server.port, port=self.port, size=size))

    def url_of(self, database):
        return f"postgresql://postgres@127.0.0.1:{self.port}/{database}"

    def start(self):
        self.daemon.start(_as_the_servers_user(self.program, self._settings), {})
        tether(self.daemon.process.pid)
        self.daemon.wait_until(lambda: listening(self.port))
        return self

    def kill(self):
        self.daemon.stop(grace=0)

    def close(self):
        self.kill()
        shutil.rmtree(self._settings.parent)
