"""PostgreSQL, which keeps its port and its data across restarts. Every method blocks."""

import os
import pwd
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from reach_mq.local.daemon import Daemon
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


class Postgres(Server):
    """`folder` gets the log. `settings` are as in postgresql.conf, such as `{"max_connections": 20}`."""

    def __init__(self, folder, settings=None):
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

    def url_of(self, database):
        return f"postgresql://postgres@127.0.0.1:{self.port}/{database}"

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
        self._data = tempfile.mkdtemp(prefix="reach-postgres-")
        if IS_ROOT:
            shutil.chown(self._data, "nobody")
        options = ["--username=postgres", "--auth=trust", "--encoding=UTF8", "--no-locale", "--no-sync"]
        command = self._command("initdb", "-D", self._data, *options)
        done = subprocess.run(command, env={}, cwd=self._data, capture_output=True, text=True, timeout=120)
        assert done.returncode == 0, done.stdout + done.stderr

    def _command(self, name, *arguments):
        command = [self.prefix / "bin" / name, *arguments]
        if not IS_ROOT:
            return command
        nobody = pwd.getpwnam("nobody")
        return [sys.executable, "-I", "-c", BECOME_USER, str(nobody.pw_uid), str(nobody.pw_gid), *command]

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
