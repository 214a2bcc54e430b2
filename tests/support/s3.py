"""A real S3 server: SeaweedFS, in one process on loopback."""

import json
from pathlib import Path

from obstore.exceptions import BaseError
from obstore.store import S3Store

from reach_mq.local.daemon import Daemon
from tests.support.ports import free_port
from tests.support.servers import Server, program, tether

KEY, SECRET, BUCKET = "tests", "not-a-secret", "files"


class S3(Server):
    """`env` has all that a process needs to keep its files here. With keys, it asks no service for any."""

    def __init__(self, folder):
        self.folder = Path(folder)
        self.prefix = program("seaweedfs", "4.18")
        self.daemon = Daemon(self.folder, "seaweedfs")
        parts = ("master", "volume", "filer", "s3")
        self.ports = {f"{part}.port{kind}": free_port() for part in parts for kind in ("", ".grpc")}
        self.endpoint = f"http://127.0.0.1:{self.ports['s3.port']}"
        self.env = {
            "REACH_FILES_URL": f"s3://{BUCKET}/reach",
            "AWS_ENDPOINT": self.endpoint,
            "AWS_ALLOW_HTTP": "true",
            "AWS_REGION": "us-east-1",
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
        }

    def start(self):
        identity = {
            "name": KEY,
            "credentials": [{"accessKey": KEY, "secretKey": SECRET}],
            "actions": ["Admin"],
        }
        (self.folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        options = {
            "dir": self.folder,
            "ip": "127.0.0.1",
            "ip.bind": "127.0.0.1",
            "master.telemetry": "false",
            "master.volumeSizeLimitMB": 1024,
            "volume.max": 16,
            "volume.minFreeSpace": 0,
            "s3": "true",
            "s3.config": self.folder / "s3.json",
            "s3.port.iceberg": 0,
            **self.ports,
        }
        flags = [f"-{name}={value}" for name, value in options.items()]
        self.daemon.start([self.prefix / "bin/weed", "server", *flags], {})
        tether(self.daemon.process.pid)
        self.daemon.wait_until(self._takes_objects)
        return self

    def kill(self):
        self.daemon.stop(grace=0)

    stop = kill

    def _takes_objects(self):
        """An administrator's first object makes the bucket."""
        config = {
            "endpoint": self.endpoint,
            "access_key_id": KEY,
            "secret_access_key": SECRET,
            "region": "us-east-1",
        }
        bucket = S3Store(
            BUCKET, **config, client_options={"allow_http": True}, retry_config={"max_retries": 0}
        )
        try:
            bucket.put("ready", b"x" * 4096)
        except (BaseError, FileNotFoundError):
            return False
        return True
