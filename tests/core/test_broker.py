import inspect
import ssl

import pytest
from redis import SSLConnection

from ovbatch_core.broker import _TLS_OPTIONS, Broker
from ovbatch_core.errors import UsageError


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("CELERY_BROKER_URL", "memory://"),
        ("CELERY_BROKER_WRITE_URL", "memory://"),
        ("CELERY_RESULT_BACKEND", "django-db"),
        ("CELERY_CONFIG_MODULE", "shop.celeryconfig"),
        ("CELERY_LOADER", "shop.Loader"),
    ],
)
def test_another_applications_settings_are_not_used(redis_url, monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    broker = Broker(redis_url)
    broker.publish("model", "exact", 1, "job")
    broker.close()
    monkeypatch.delenv(name)
    broker = Broker(redis_url)
    assert broker.queue_length("model", "exact") == 1
    broker.close()


def test_a_certificate_is_demanded_over_tls():
    assert Broker("rediss://127.0.0.1/0").app.connection_for_write().ssl == {"ssl_cert_reqs": ssl.CERT_REQUIRED}


def test_a_database_that_is_no_number_is_refused():
    with pytest.raises(UsageError, match="must end in a database's number"):
        Broker("redis://127.0.0.1/ovbatch")


def test_a_scheme_in_capitals_demands_a_certificate_too():
    assert Broker("REDISS://127.0.0.1/0").app.connection_for_write().ssl == {"ssl_cert_reqs": ssl.CERT_REQUIRED}


def test_a_password_may_hold_a_semicolon():
    assert Broker("redis://:a;b@127.0.0.1/0").app.connection_for_write().password == "a;b"


@pytest.mark.parametrize("option", ["socket_timeout=5", "ssl_cert_reqs=yes"])
def test_an_option_that_celery_lacks_is_refused(option):
    with pytest.raises(UsageError, match=f"has an option .*{option.partition('=')[0]}"):
        Broker(f"rediss://127.0.0.1/0?{option}")


@pytest.mark.parametrize("name", ["ssl_ca_cert", "ssl_min_version"])
def test_a_tls_option_that_redis_cannot_take_is_named(name):
    with pytest.raises(UsageError, match=f"cannot set {name}; its TLS options are ssl_ca_certs, "):
        Broker(f"rediss://127.0.0.1/0?ssl_cert_reqs=required&{name}=771")


def test_redis_knows_each_tls_option_that_is_let_through():
    assert set(_TLS_OPTIONS) <= inspect.signature(SSLConnection).parameters.keys()
