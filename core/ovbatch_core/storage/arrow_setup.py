"""Sets Arrow up for a process of ovbatch's own. A program that uses the Python client keeps Arrow as it is."""

import sys
from importlib.abc import MetaPathFinder

import pyarrow as pa


class _NoPandas(MetaPathFinder):
    def find_spec(self, name: str, *_: object) -> None:
        if name == "pandas":
            raise ModuleNotFoundError(name)


def keep_pandas_from_arrow() -> None:
    """Where pandas is installed, Arrow's first array imports it, which takes a third of a second. It tries once."""
    sys.meta_path.insert(0, finder := _NoPandas())
    pa.array([0])
    sys.meta_path.remove(finder)
