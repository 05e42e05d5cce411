"""The report, as Markdown. It is written line by line, so a driver that crashes leaves all that came before."""

import platform
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from importlib.metadata import version
from pathlib import Path

from ovbatch.diagnostics.selftest.checks import Check, check_model
from ovbatch_worker.engines.accuracy import allowed_drift
from ovbatch_worker.engines.device import Device
from ovbatch_worker.engines.loader import ModelEngines
from ovbatch_worker.models.prepared import PreparedModel

_PACKAGES = ("ovbatch", "openvino", "openvino-genai", "transformers", "numpy")
_MEASURES = {"language": "a logprob", "classifier": "a logit", "embedding": "1 - cosine"}
_ROW = "| {:<15} | {:<6} | {:>7} | {:>7} | {:>14} | {:>14} |"
# OpenVINO names its own source files by relative paths, which are worth keeping.
_URL_OR_PATH = re.compile(r"""\w+://\S+|(?<![\w.])(?:[A-Za-z]:|~)?[/\\][^\s'"]+""")


def write_report(models: Sequence[PreparedModel], device: Device, write: Callable[[str], None]) -> bool:
    """Returns whether some rows ran and none failed."""
    write("\n".join(_machine(device)))
    verdicts: Counter[str] = Counter()
    for model in models:
        write("\n".join(_heading(model, device)))
        problems = []
        for check in check_model(ModelEngines(model, device)):
            write(_row(check))
            verdicts[check.verdict] += 1
            if check.problem:
                problems.append(f"- {check.kind}: {without_paths(check.problem, model.folder)}")
        if problems:
            write("\n".join(["", *problems]))
    write(f"\n{verdicts['ok']} passed, {verdicts['FAIL']} failed, {verdicts['skip']} skipped.")
    return bool(verdicts["ok"]) and not verdicts["FAIL"]


def without_paths(message: str, folder: Path) -> str:
    """On one line. The known folders go first, because their names may hold spaces."""
    for known in (folder, Path.home()):
        if known != known.parent:
            message = message.replace(str(known), "/folder")
    return " ".join(_URL_OR_PATH.sub("(path)", message).split())


def _machine(device: Device) -> Iterator[str]:
    yield f"## ovbatch selftest on {device.name}\n"
    yield f"- Versions: {', '.join(f'{name} {version(name)}' for name in _PACKAGES)}"
    yield f"- System: {platform.platform()}, Python {platform.python_version()}"
    yield f"- CPU: {Device(threads=device.threads).description}"
    if not device.is_cpu:
        yield f"- {device.name}: {device.description}"


def _heading(model: PreparedModel, device: Device) -> Iterator[str]:
    """A model's name may be private, so it is described instead."""
    size = f"{model.parameter_count / 1e6:,.0f}M parameters"
    yield f"\n### {model.architecture} {model.kind} model, {size}, fingerprint {model.fingerprint[:12]}\n"
    yield (
        f"At {model.precision}, in {device.arithmetic(model.precision)}. "
        f"The drift is that of {_MEASURES[model.kind]}, and {allowed_drift(model):g} is allowed.\n"
    )
    yield _ROW.format("rows", "result", "drift", "CPU", f"{device.name}, 1st run", f"{device.name}, 2nd run")
    yield _ROW.format(*["---"] * 2, *["---:"] * 4)


def _row(check: Check) -> str:
    times = [f"{seconds:.2f} s" for seconds in check.seconds] or [""] * 3
    return _ROW.format(check.kind, check.verdict, "" if check.drift is None else f"{check.drift:.1e}", *times)
