"""Deltas between a worker and a server, through files and through Redis."""

import os
import ssl

import pytest

from ovbatch_core.domain.results import Alternative, Delta, Position
from ovbatch_core.settings import Settings
from ovbatch_core.storage.token_streams import StreamReader, StreamWriter

FIRST = Delta(choice=0, text="a\n", positions=(Position(Alternative(7, b"\xe2", -0.1), 0, ()),))
SECOND = Delta(choice=1, reasoning="é")


@pytest.fixture(params=["files", "redis"])
def settings(request, tmp_path):
    return Settings(
        home=tmp_path, broker_url=request.getfixturevalue("redis_url") if request.param == "redis" else None
    )


def send(writer, request_id, delta):
    writer.add(request_id, delta)
    writer.flush()


def test_deltas_arrive_once_and_in_order(settings):
    reader, writer = StreamReader(settings), StreamWriter(settings)
    reader.open("a")
    reader.open("b")
    for request_id, delta in (("a", FIRST), ("b", SECOND), ("a", SECOND)):
        send(writer, request_id, delta)
    assert reader.read(["a", "b"]) == {"a": [FIRST, SECOND], "b": [SECOND]}
    send(writer, "b", FIRST)
    assert reader.read(["a", "b"]) == {"b": [FIRST]}


def test_a_stream_stops_where_another_worker_begins_anew(settings):
    reader, lost, successor = StreamReader(settings), StreamWriter(settings), StreamWriter(settings)
    reader.open("a")
    for writer in (lost, successor, successor):
        send(writer, "a", FIRST)
    assert reader.read(["a"]) == {"a": [FIRST]}
    assert not reader


def test_a_stream_stops_where_redis_has_lost_a_message(redis, redis_url):
    reader, writer = StreamReader(Settings(broker_url=redis_url)), StreamWriter(Settings(broker_url=redis_url))
    reader.open("a")
    send(writer, "a", FIRST)
    redis.flush()
    send(writer, "a", SECOND)
    assert reader.read(["a"]) == {}


def test_no_file_stays_behind(tmp_path):
    settings = Settings(home=tmp_path)
    StreamReader(settings).open("of-a-killed-server")
    os.utime(tmp_path / "streams/of-a-killed-server", (0, 0))
    reader = StreamReader(settings)
    reader.open("a")
    reader.close("a")
    send(StreamWriter(settings), "a", FIRST)
    assert list((tmp_path / "streams").iterdir()) == []


def test_tls_is_set_up_as_for_the_broker(tmp_path):
    url = "rediss://127.0.0.1/0?ssl_cert_reqs=CERT_OPTIONAL&ssl_check_hostname=false&connect_timeout=3"
    connection = StreamWriter(
        Settings(home=tmp_path, broker_url=url)
    )._transport._client.connection_pool.make_connection()
    assert (connection.cert_reqs, connection.check_hostname) == (ssl.CERT_OPTIONAL, False)
