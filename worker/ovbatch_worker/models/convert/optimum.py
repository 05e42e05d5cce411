"""Has optimum-intel export a model that no builder knows, in a process of its own."""

import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

from ovbatch_core.errors import ModelError
from ovbatch_worker.models.prepared import Kind
from ovbatch_worker.models.progress import Progress
from ovbatch_worker.parent import exit_with_parent

_TASKS = {
    "language": "text-generation-with-past",
    "embedding": "feature-extraction",
    "classifier": "text-classification",
}


def require_optimum(name: str, reason: str) -> None:
    if not (find_spec("optimum") and find_spec("optimum.intel")):
        raise ModelError(f"{name} uses {reason}, which takes optimum-intel; run pip install 'ovbatch[convert]'")


def export(name: str, reason: str, source: Path, kind: Kind, progress: Progress, *, trust_remote_code: bool) -> Path:
    """The folder, beside `source`, that the graph was written to."""
    require_optimum(name, reason)
    progress.begin(f"exporting with optimum-intel, because of {reason}")
    target, log = source.with_name("exported"), source.with_name("export.log")
    command = [sys.executable, "-m", __name__, str(source), str(target), _TASKS[kind], str(trust_remote_code)]
    with (
        log.open("wb") as output,
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=output, stderr=output, cwd=log.parent) as child,
    ):
        status = child.wait()
    if status == 0:
        return target
    if status < 0:
        raise ModelError(f"the export of {name} was ended by signal {-status}; it may need more memory")
    last_line = log.read_text(errors="replace").strip().rpartition("\n")[2][:300]
    newest = re.search(r"Maximum required is (\d[\d.]*\d)", last_line)
    remedy = f"run pip install 'transformers<={newest[1]}'" if newest else "use a ready OpenVINO copy"
    raise ModelError(f"optimum-intel cannot export {name} ({last_line}); {remedy}")


def _export_here(source: str, target: str, task: str, trust_remote_code: str) -> None:
    from optimum.exporters.openvino import main_export
    from optimum.intel import OVConfig

    main_export(
        source,
        target,
        task=task,
        library_name="transformers",
        trust_remote_code=trust_remote_code == "True",
        # Left to itself, it rounds the weights of a large model to 8 bits.
        ov_config=OVConfig(dtype="fp32"),
        # Tracing in 16 bits would round the constants that a model computes, too.
        model_loading_kwargs={"torch_dtype": "float32"},
    )


if __name__ == "__main__":
    exit_with_parent()
    try:
        _export_here(*sys.argv[1:])
    except Exception as error:
        sys.exit(f"\n{type(error).__name__}: {' '.join(str(error).split())}")
