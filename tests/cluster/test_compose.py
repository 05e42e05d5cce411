"""compose.yaml without a Docker engine: Compose reads it, and its very commands run as plain processes."""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import psycopg
import pytest
import redis

from tests.cluster.cluster import ROOT, score_rows
from tests.support.command_line import wait_until
from tests.support.servers import find_program, free_port, require

pytestmark = pytest.mark.slow

SECRETS = {"POSTGRES_PASSWORD": "one", "REDIS_PASSWORD": "two", "OVBATCH_API_KEY": "three-three-three"}


def compose_config(environment):
    command = [require("docker-compose", "docker-compose"), "--env-file", os.devnull, "--profile", "gpu", "config"]
    environment = {"PATH": os.environ["PATH"], **environment}
    return subprocess.run([*command, "--format", "json"], cwd=ROOT, env=environment, capture_output=True, text=True)


@pytest.mark.parametrize("missing", SECRETS)
def test_no_secret_has_a_default(missing):
    refused = compose_config({name: value for name, value in SECRETS.items() if name != missing})
    assert refused.returncode != 0
    assert missing in refused.stderr


def test_only_the_api_is_published_and_workers_can_scale():
    services = json.loads(compose_config(SECRETS).stdout)["services"]
    assert [name for name, service in services.items() if "ports" in service] == ["api"]
    assert services["api"]["ports"][0]["host_ip"] == "127.0.0.1"
    assert not any("container_name" in service for service in services.values())
    assert [name for name, service in services.items() if "healthcheck" not in service] == ["migrate"]
    assert services["gpu-worker"]["devices"][0]["source"] == "/dev/dri"


def test_its_commands_make_a_working_cluster(cli, postgres, tiny_model):
    services = json.loads(compose_config({**SECRETS, "MODEL": f"tiny={tiny_model}"}).stdout)["services"]
    redis_port, api_port, home = str(free_port()), str(free_port()), cli.environment
    places = {"@postgres:": "@127.0.0.1:", "@redis:": "@127.0.0.1:", "0.0.0.0": "127.0.0.1"}
    places |= {"5432": str(postgres.port), "6379": redis_port, "8000": api_port, "/storage": str(cli.folder / "shared")}

    def here(text):
        """Containers' names, ports and volumes become this machine's loopback and folders."""
        pattern = "|".join(map(re.escape, places))
        return text if tiny_model in text else re.sub(pattern, lambda found: places[found[0]], text)

    def prepared(name, words):
        cli.environment = home | {key: here(value) for key, value in services[name].get("environment", {}).items()}
        beside_python = Path(sys.executable).with_name(words[0])
        return [str(beside_python) if beside_python.exists() else find_program(words[0]), *map(here, words[1:])]

    def start(name, *more):
        return cli.start(*more, program=prepared(name, services[name]["command"]))

    def is_healthy(name):
        return cli.start(program=prepared(name, services[name]["healthcheck"]["test"][1:])).wait() == 0

    with psycopg.connect(postgres.new_database(), autocommit=True) as connection:
        connection.execute("CREATE ROLE ovbatch LOGIN")
        connection.execute("CREATE DATABASE ovbatch OWNER ovbatch")
    assert is_healthy("postgres")
    assert not is_healthy("redis")
    start("redis", "--bind", "127.0.0.1", "--port", redis_port)
    wait_until(lambda: is_healthy("redis"), "Redis")
    with redis.Redis(port=int(redis_port), host="127.0.0.1", password=SECRETS["REDIS_PASSWORD"]) as client:
        assert client.config_get("maxmemory-policy") == {"maxmemory-policy": "noeviction"}
    assert start("migrate").wait() == 0
    assert not is_healthy("worker")
    started = [start("api"), start("worker")]
    wait_until(lambda: is_healthy("api") and is_healthy("worker"), "the API and the worker")

    cli.environment = home | {
        "OVBATCH_URL": f"http://127.0.0.1:{api_port}",
        "OVBATCH_API_KEY": SECRETS["OVBATCH_API_KEY"],
    }
    assert [result["error_code"] for result in cli.run(score_rows(3), "tiny")] == [None] * 3
    assert list((cli.folder / "shared").glob("jobs/*/result-*.parquet"))
    for process in started:
        process.send_signal(signal.SIGTERM)
        assert process.wait(60) == 0
