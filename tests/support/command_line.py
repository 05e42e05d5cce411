"""Runs the `ovbatch` command as a user would."""

import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

PROGRAM = str(Path(sys.executable).with_name("ovbatch"))
_LIMIT_SECONDS = 600

# Imports are most of a short command's time, so commands are forked from one process that has done them.
_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(
    [
        __name__,
        "pytest",  # each fork loads the main module again
        "alembic.command",
        "pandas",  # Arrow imports it, where it is installed
        "ovbatch.main",
        "ovbatch.connections.database",
        "ovbatch.connections.http",
        "ovbatch.terminal.progress",
    ]
)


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


def _run_forked(command, cwd, env):
    with tempfile.TemporaryDirectory() as folder:
        outputs = Path(folder, "stdout"), Path(folder, "stderr")
        process = _FORKS.Process(target=_become_command, args=(command, cwd, env, outputs))
        process.start()
        try:
            process.join(_LIMIT_SECONDS)
        finally:
            process.kill()
        process.join()
        return subprocess.CompletedProcess(command, process.exitcode, *(path.read_text() for path in outputs))


def _become_command(command, cwd, env, outputs):
    from ovbatch.main import main

    for stream, path in zip((sys.stdout, sys.stderr), outputs, strict=True):
        with path.open("wb") as file:
            os.dup2(file.fileno(), stream.fileno())
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    sys.argv = command
    main()


def _checked(done, status):
    assert "Traceback" not in done.stderr, done.stderr
    assert done.returncode == status, done.stderr
    return done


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
        if stdin is not None:
            return self.installed(*arguments, status=status, stdin=stdin)
        return _checked(_run_forked([PROGRAM, *map(str, arguments)], **self._where()), status)

    def installed(self, *arguments, status=0, stdin=None):
        """The same in a new interpreter, for a test of what happens as Python starts or imports."""
        options = {"input": stdin, "capture_output": True, "text": True, "timeout": _LIMIT_SECONDS}
        return _checked(subprocess.run([PROGRAM, *map(str, arguments)], **options, **self._where()), status)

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
