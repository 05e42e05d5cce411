import logging

from ovbatch_core.errors import UnavailableError
from ovbatch_core.logs import OutageLog


def test_an_outage_is_logged_once_for_each_reason_and_again_after_it_has_ended(caplog):
    outage = OutageLog(logging.getLogger(__name__))
    for reason in ("down", "down", "full"):
        outage.failed(UnavailableError(reason))
    outage.succeeded()
    outage.failed(UnavailableError("full"))
    assert caplog.messages == ["down; trying again", "full; trying again", "full; trying again"]
