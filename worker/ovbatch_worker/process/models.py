"""Prepares a model for a worker to serve, with its draft where the precision is `auto`."""

import logging
from functools import partial

from ovbatch_core.constants import Precision
from ovbatch_core.errors import ModelError
from ovbatch_core.settings import Settings
from ovbatch_worker.engines.device import Device
from ovbatch_worker.engines.draft import draft_precision
from ovbatch_worker.models.cache import prepare
from ovbatch_worker.process.config import ServedModel

log = logging.getLogger(__name__)


def prepare_served(
    name: str,
    source: str,
    precision: Precision,
    settings: Settings,
    device: Device,
    *,
    base: str | None,
    trust_remote_code: bool,
) -> ServedModel:
    prepare_at = partial(prepare, source, settings.model_cache, base=base, trust_remote_code=trust_remote_code)
    model, draft = prepare_at(precision=precision), None
    if precision != "auto":
        return ServedModel(name, model)
    device.check_present()
    if wanted := draft_precision(model, device, settings.draft_precision):
        try:
            draft = prepare_at(precision=wanted)
        except ModelError as error:
            if settings.draft_precision:
                raise ModelError(f"OVBATCH_DRAFT_PRECISION is {wanted}, and {error}") from error
            log.warning("%s has no draft in %s, so --precision auto computes it in float32: %s", name, wanted, error)
    if draft and draft.fingerprint != model.fingerprint:
        raise ModelError(f"{source} changed while it was read; try again once it is fully written")
    return ServedModel(name, model, is_auto=True, draft=draft)
