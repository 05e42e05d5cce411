"""Batch inference on OpenVINO."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ovbatch.client import Client
    from ovbatch_core.errors import OvbatchError
    from ovbatch_core.protocol.openai.batch import Batch

__all__ = ["Batch", "Client", "OvbatchError"]


def __getattr__(name: str) -> Any:
    """The command imports this package too, and its help must not wait for Arrow."""
    if name not in __all__:
        raise AttributeError(f"module 'ovbatch' has no attribute {name!r}")
    from ovbatch import client

    return getattr(client, name)
