"""Runs the installed `ovbatch` command as a user would."""

import json
import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

PROGRAM = str(Path(sys.executable).with_name("ovbatch"))


def wait_until(condition, what="the condition", seconds=90):
    """Returns the condition's first true value. The limit only ends a test that is stuck; it measures nothing."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.05)
    return value


def parse_jsonl(text):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return [json.loads(line, parse_constant=refuse) for line in text.splitlines()]


class CommandLine:
    def __init__(self, folder):
        self.folder = folder
        self.environment = {"OVBATCH_HOME": str(folder / "home")}
        self._started = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self._started:
            if process.poll() is None:
                for member in [*psutil.Process(process.pid).children(recursive=True), process]:
                    with suppress(psutil.NoSuchProcess):
                        member.kill()
            process.wait()

    def __call__(self, *arguments, status=0, stdin=None):
        """Runs a command to its end, and checks its exit status and that it showed no traceback."""
        done = subprocess.run(
            [PROGRAM, *map(str, arguments)], input=stdin, capture_output=True, text=True, timeout=600, **self._where()
        )
        assert "Traceback" not in done.stderr, done.stderr
        assert done.returncode == status, done.stderr
        return done

    def start(self, *arguments, program=(PROGRAM,)):
        """Starts a command in the background. What it prints goes to the file `process.log`."""
        log = self.folder / f"process-{len(self._started)}.log"
        with log.open("wb") as stream:
            process = subprocess.Popen(
                [*program, *map(str, arguments)], stdout=stream, stderr=stream, start_new_session=True, **self._where()
            )
        process.log = log
        self._started.append(process)
        return process

    def write(self, rows, name="rows.jsonl"):
        path = self.folder / name
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        return path

    def run(self, rows, model, *flags, status=0):
        """The results of `ovbatch run` on these rows."""
        return parse_jsonl(self("run", self.write(rows), "--model", model, *flags, status=status).stdout)

    def status(self, job):
        return json.loads(self("status", job, "--json").stdout)

    def jobs(self):
        return json.loads(self("list", "--json").stdout)

    def backend(self):
        """This home's database and storage, for a look that is quicker than a command."""
        from ovbatch_core.backend import Backend
        from ovbatch_core.settings import Settings

        values = {name.removeprefix("OVBATCH_").lower(): value for name, value in self.environment.items()}
        return Backend(Settings(**{name: value for name, value in values.items() if name in Settings.model_fields}))

    def _where(self):
        return {"cwd": self.folder, "env": os.environ | self.environment}
