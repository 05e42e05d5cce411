import pytest

from ovbatch_core.jobs import ingest
from tests.support.command_line import CommandLine
from tests.support.job_fixture import JobFixture


@pytest.fixture
def job_fixture(tmp_path):
    """It shares its folder and its jobs with `cli`."""
    with CommandLine(tmp_path).backend() as backend:
        yield JobFixture(tmp_path, backend)


@pytest.fixture
def small_windows(monkeypatch):
    """So that a few rows cross the edges that a large file does."""
    monkeypatch.setattr(ingest, "WINDOW_ROWS", 3)
