"""docker-compose.yml and the Dockerfile, checked as far as is possible without a Docker engine."""

import json
import re
import shlex
import subprocess
import tomllib
from importlib.util import find_spec
from pathlib import Path
from urllib.parse import urlsplit

import pytest
import typer.main

from reach_mq.cli.app import app
from reach_mq.server.app import create_app
from reach_mq.settings import Settings
from reach_mq.store import store_for
from tests.support import Broker, Redis, program
from tests.support.postgres import POSTGRES_VERSION
from tests.support.processes import ROOT

DOCKERFILE = [
    line.split(maxsplit=1)
    for line in (ROOT / "Dockerfile").read_text().replace("\\\n", " ").splitlines()
    if line and not line.startswith("#")
]


def instructions(name):
    return [arguments for instruction, arguments in DOCKERFILE if instruction == name]


def configured(home, profile, **variables):
    compose = next(path for path in program("docker-compose", "5").rglob("docker-compose") if path.is_file())
    done = subprocess.run(
        [compose, "--file", ROOT / "docker-compose.yml", "--profile", profile, "config", "--format", "json"],
        env={"HOME": str(home), **variables},
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout)["services"]


@pytest.fixture(scope="module")
def services(tmp_path_factory):
    return configured(tmp_path_factory.mktemp("docker"), "*")


@pytest.fixture(scope="module")
def ours(services):
    """The services that run the Dockerfile's image."""
    built = [service for service in services.values() if "build" in service]
    assert built
    return built


def parse(argv):
    """Parse a `reach` command line without running it, and return its parameters."""
    name, *arguments = argv
    assert name == "reach"
    command = typer.main.get_command(app)
    while hasattr(command, "commands") and not arguments[0].startswith("-"):
        name, *arguments = arguments
        assert name in command.commands, f"`reach` has no command `{name}`"
        command = command.commands[name]
    return {} if arguments == ["--help"] else command.make_context(name, arguments).params


def test_every_port_is_on_loopback(services):
    assert {port.get("host_ip") for s in services.values() for port in s.get("ports", [])} == {"127.0.0.1"}


def test_every_mounted_file_exists(services):
    mounts = [v for service in services.values() for v in service.get("volumes", []) if v["type"] == "bind"]
    assert {Path(mount["source"]) for mount in mounts} >= set((ROOT / "broker_config").iterdir())
    assert [mount["source"] for mount in mounts if not Path(mount["source"]).exists()] == []


def test_every_reach_command_parses_and_its_targets_exist(ours):
    for argv in [service["command"] for service in ours] + [json.loads(c) for c in instructions("CMD")]:
        for value in parse(argv).values():
            for target in map(str, value if isinstance(value, list | tuple) else ()):
                assert (ROOT / target).exists() or find_spec(target.partition(":")[0]), target
                assert re.match(r"workers[./]", target), f"{target} is not in the image"


def test_the_check_of_commands_notices_mistakes():
    with pytest.raises(AssertionError, match="no command `wroker`"):
        parse(["reach", "wroker"])
    with pytest.raises(Exception, match="No such option"):
        parse(["reach", "broker", "up", "--prot", "1"])


def test_every_setting_exists_and_every_url_names_a_service(services, ours):
    for service in ours:
        given = {k[6:].lower(): v for k, v in service["environment"].items() if k.startswith("REACH_")}
        # Importing the gateway has defined its own settings, and the console's.
        assert set(given) <= {name for kind in Settings.__subclasses__() for name in kind.model_fields}
        settings = Settings.load(**{name: value or None for name, value in given.items()})
        for url in map(urlsplit, [*settings.urls, settings.store]):
            assert url.port in [port["target"] for port in services[url.hostname]["ports"]]
            assert service["depends_on"][url.hostname]["condition"] == "service_healthy"


def test_the_gateway_has_no_default_token_and_does_not_start_without_one(services):
    service = services["gateway"]
    assert service["environment"]["REACH_API_TOKEN"] == ""
    with pytest.raises(ValueError, match="REACH_API_TOKEN"):
        create_app(Settings.load(), parse(service["command"])["host"])


def test_health_checks_ask_a_port_that_the_command_opens(ours):
    for service in ours:
        [port] = re.findall(r"//127\.0\.0\.1:(\d+)/", " ".join(service["healthcheck"]["test"]))
        assert port in map(str, parse(service["command"]).values())


def test_the_image_copies_files_that_exist_and_installs_extras_that_exist():
    allowed = {line[1:] for line in (ROOT / ".dockerignore").read_text().splitlines() if line.startswith("!")}
    copied = {source for line in instructions("COPY") if "--from" not in line for source in line.split()[:-1]}
    assert all((ROOT / source).exists() for source in copied)
    assert copied <= allowed

    pyproject = tomllib.loads((ROOT / "pyproject.toml").read_text())
    wheel = pyproject["tool"]["hatch"]["build"]["targets"]["wheel"]
    needed = {"pyproject.toml", pyproject["project"]["readme"], *wheel["only-include"]}
    assert {Path(path).parts[0] for path in needed} <= copied
    [extras] = re.findall(r'"\.\[(.*)\]"', " ".join(instructions("RUN")))
    assert set(extras.split(",")) <= set(pyproject["project"]["optional-dependencies"])


def test_the_image_runs_as_the_user_that_it_creates():
    user = instructions("USER")[-1]
    assert user not in ("0", "root")
    assert any(user in shlex.split(line) for line in instructions("RUN") if "useradd" in line)


def test_rabbitmq_boots_with_the_mounted_configuration(services, tmp_path):
    service = services["rabbitmq"]
    mounted = {v["target"]: Path(v["source"]) for v in service["volumes"] if v["type"] == "bind"}
    [definitions] = re.findall(r"local\.path = (.*)", mounted["/etc/rabbitmq/rabbitmq.conf"].read_text())
    assert mounted[definitions].name == "definitions.json"

    extra = "\n".join(source.read_text() for target, source in mounted.items() if "/conf.d/" in target)
    with Broker(tmp_path, extra) as broker:
        assert broker.eval("application:get_env(rabbit, loopback_users)") == "{ok, []}"
        _, tool, *arguments = service["healthcheck"]["test"]
        broker.ctl(*(broker.port if word == "5672" else word for word in arguments), tool=tool)


def test_redis_persists_and_never_evicts(services, tmp_path):
    service = services["redis"]
    assert [volume["target"] for volume in service["volumes"]] == ["/data"]
    unsafe = ["--appendonly", "no", "--maxmemory-policy", "allkeys-lru"]  # for the command to override
    with Redis(tmp_path, unsafe + service["command"][1:]) as server:
        assert (server.prefix / "bin" / service["command"][0]).exists()
        assert server.command("INFO")["aof_enabled"] == 1
        assert "always" in str(server.command("CONFIG", "GET", "appendfsync"))
        assert server.command("INFO")["maxmemory_policy"] == "noeviction"
        _, tool, *arguments = service["healthcheck"]["test"]
        subprocess.run([server.prefix / "bin" / tool, "-p", str(server.port), *arguments], check=True)


async def test_the_documented_command_puts_the_workers_on_postgres(tmp_path, postgres, namespace):
    page = (ROOT / "docs/how-to/local-broker.md").read_text()
    [(store_url, profile)] = re.findall(r"STORE_URL=(\S+) docker compose --profile (\w+) up", page)
    services = configured(tmp_path, profile, STORE_URL=store_url)
    url = urlsplit(services["workers"]["environment"]["REACH_STORE_URL"])
    service = services[url.hostname]
    assert service["image"] == f"postgres:{POSTGRES_VERSION}"
    assert url.port in [port["target"] for port in service["ports"]]
    assert services["workers"]["depends_on"][url.hostname]["condition"] == "service_healthy"
    assert "postgres" not in configured(tmp_path, "gateway")

    # The image creates this user and this database.
    user, password, database = (service["environment"][f"POSTGRES_{n}"] for n in ("USER", "PASSWORD", "DB"))
    postgres.sql(f"CREATE USER {user} PASSWORD '{password}'")
    postgres.sql(f"CREATE DATABASE {database} OWNER {user}")
    _, tool, *arguments = service["healthcheck"]["test"]
    subprocess.run([postgres.prefix / "bin" / tool, "--port", str(postgres.port), *arguments], check=True)
    store = store_for(
        store_url.replace(f"{url.hostname}:{url.port}", f"127.0.0.1:{postgres.port}"), namespace, 60
    )
    await store.open()
    try:
        await store.check()
    finally:
        await store.close()
