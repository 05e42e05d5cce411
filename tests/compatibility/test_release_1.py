"""A program for version 1.0.0 finds all that it found there: commands, flags, routes, Python calls and answers."""

import json

import pytest

from tests.compatibility.release_1_program import ANYTHING, REPORT, report, write_models


def differences(now, then, place=""):
    """This version may add fields."""
    if isinstance(then, dict) and isinstance(now, dict):
        for name in then:
            if name in now:
                yield from differences(now[name], then[name], f"{place}/{name}")
            else:
                yield f"{place}/{name} is gone"
    elif isinstance(then, list) and isinstance(now, list) and len(now) == len(then):
        for index, pair in enumerate(zip(now, then, strict=True)):
            yield from differences(*pair, f"{place}/{index}")
    elif then != ANYTHING and now != (pytest.approx(then, abs=1e-3, rel=1e-3) if isinstance(then, float) else then):
        yield f"{place} was {then!r} and is {now!r}"


def test_this_version_gives_all_that_release_1_gave(cli):
    write_models(cli.folder)
    assert list(differences(report(cli), json.loads(REPORT.read_text()))) == []


def test_the_comparison_notices_a_loss_and_a_change_but_allows_an_addition():
    then = {"flags": {"--a": 1, "--b": 1}, "scores": [-1.0], "id": ANYTHING}
    now = {"flags": {"--a": 1, "--c": 1}, "scores": [-1.01], "id": "x"}
    assert list(differences(now, then)) == ["/flags/--b is gone", "/scores/0 was -1.0 and is -1.01"]
