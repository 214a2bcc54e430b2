"""The stores of the chaos run. Each syncs every write, and has a `url`, a `server` to kill, and a `cut`."""

from tests.support import Postgres, Redis


class RedisStore:
    def __init__(self, stack, folder, form):
        self.server = stack.enter_context(Redis(folder / "redis", ["--appendfsync", "always"]))
        self.url = self.server.url

    def cut(self):
        self.server.command("CLIENT", "KILL", "TYPE", "normal")


class PostgresStore:
    def __init__(self, stack, folder, form):
        self.server = stack.enter_context(Postgres(folder / "postgres", {"fsync": "on"}))
        self.url = self.server.url
        if form.has_standby:
            standby = Postgres(folder / "standby", {"fsync": "on"}, standby_of=self.server)
            self._standby = stack.enter_context(standby)
            self.server.wait_for_its_standby()
            self.url = self.url.replace(
                f":{self.server.port}/", f":{self.server.port},127.0.0.1:{standby.port}/"
            )

    def cut(self):
        self.server.drop_connections("postgres")

    def promote_standby(self):
        self.server = self._standby
        self.server.promote()


STORES = {"redis": RedisStore, "postgres": PostgresStore}
