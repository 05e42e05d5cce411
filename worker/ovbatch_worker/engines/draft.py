"""Chooses the precision in which `--precision auto` drafts its rows."""

from ovbatch_core.constants import DraftPrecision
from ovbatch_worker.engines.device import Device
from ovbatch_worker.engines.int8_units import has_int8_units
from ovbatch_worker.models.prepared import PreparedModel


def draft_precision(model: PreparedModel, device: Device, chosen: DraftPrecision | None) -> DraftPrecision | None:
    """None where nothing is faster than float32, or the model makes no decision that a margin could vouch for."""
    if model.kind == "embedding" or model.state_values:
        return None
    return chosen or fastest_precision(device)


def fastest_precision(device: Device) -> DraftPrecision | None:
    """16 bits go before 8, which drift several times as far and so leave many more rows to compute again."""
    if device.arithmetic("half") != "f32":
        return "half"
    return "int8" if device.is_cpu and has_int8_units() else None
