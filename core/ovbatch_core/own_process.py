"""Settings of the interpreter that suit ovbatch's own processes, and that a library may not force on its caller."""

import gc
import sys


def collect_garbage_rarely() -> None:
    """A window, or the prefix tree, is many live objects. Walking them over and over took up to a third of the time."""
    gc.set_threshold(50_000)


def spare_arrow_pandas() -> None:
    """Where pandas is installed, Arrow imports it for its first array, which takes half a second. It tries once."""
    import pyarrow as pa

    if "pandas" not in sys.modules:
        sys.modules["pandas"] = None  # type: ignore[assignment]
        pa.array([])
        del sys.modules["pandas"]
