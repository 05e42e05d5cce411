"""Chooses the precision in which `--precision auto` drafts its rows."""

from contextlib import suppress
from pathlib import Path

from ovbatch_core.constants import DraftPrecision
from ovbatch_worker.engines.device import Device
from ovbatch_worker.models.prepared import PreparedModel

_INT8_INSTRUCTIONS = frozenset({"avx512_vnni", "avx_vnni", "amx_int8"})


def draft_precision(model: PreparedModel, device: Device, chosen: DraftPrecision | None) -> DraftPrecision | None:
    """None where nothing is faster than float32, or the model makes no decision that a margin could vouch for."""
    if model.kind == "embedding" or model.state_values:
        return None
    return chosen or fastest_precision(device)


def fastest_precision(device: Device) -> DraftPrecision | None:
    """16 bits go before 8, which drift several times as far and so leave many more rows to compute again."""
    if device.arithmetic("half") != "f32":
        return "half"
    with suppress(OSError):
        if device.is_cpu and _INT8_INSTRUCTIONS.intersection(Path("/proc/cpuinfo").read_text().split()):
            return "int8"
    return None
