"""The checks of `ovbatch doctor`, each with its remedy."""

import platform
import shutil
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import psutil
import pyarrow as pa

from ovbatch.connections import connect
from ovbatch_core.backend import Backend
from ovbatch_core.domain.jobs import Status
from ovbatch_core.errors import OvbatchError
from ovbatch_core.jobs.service import JobService
from ovbatch_core.settings import Settings
from ovbatch_worker.engines.device import Device, present_devices
from ovbatch_worker.engines.gpu_driver import why_no_gpu
from ovbatch_worker.engines.host_memory import free_host_memory

_LOW_BYTES = 2e9


@dataclass(frozen=True)
class Finding:
    verdict: Literal["ok", "note", "FAIL"]
    subject: str
    text: str
    remedy: str = ""


def check_environment(settings: Settings) -> Iterator[Finding]:
    yield from _devices()
    yield from _memory_and_disk(settings)
    if settings.url:
        yield _server(settings)
        if not settings.database_url:
            return
    try:
        backend = Backend(settings)
    except OvbatchError as error:
        remedy = "check the setting that it names, or OVBATCH_DATABASE_URL, and that the server is running"
        yield Finding("FAIL", "database", str(error), remedy)
        return
    with backend:
        yield Finding("ok", "database", backend.database.location)
        yield _storage(backend)
        yield _broker(backend)
        yield from _workers(backend)


def _devices() -> Iterator[Finding]:
    devices = present_devices()
    for name, full_name in devices.items():
        yield Finding("ok", "device", f"{name}: {full_name}")
    if not any(name.startswith("GPU") for name in devices):
        yield Finding("note", "device", "no GPU, so jobs run on the CPU", why_no_gpu())
    half_type = Device().arithmetic("half")
    sets = ", ".join(_instruction_sets()) or "no vector instructions that ovbatch knows"
    if half_type == "f32":
        yield Finding("ok", "instructions", f"{sets}; no 16-bit arithmetic, so --precision half would gain nothing")
    else:
        remedy = "measure it with: ovbatch models check MODEL --precision half"
        yield Finding("note", "instructions", f"{sets}; with {half_type}, --precision half should be faster", remedy)


def _instruction_sets() -> list[str]:
    try:
        flags = set(Path("/proc/cpuinfo").read_text().split())
    except OSError:
        return [platform.machine()]
    return [name for name in ("avx2", "avx512f", "avx512_bf16", "amx_bf16", "asimd", "asimdhp", "sve") if name in flags]


def _memory_and_disk(settings: Settings) -> Iterator[Finding]:
    free = free_host_memory()
    text = f"{free / 1e9:.1f} GB free to this process, of {psutil.virtual_memory().total / 1e9:.1f} GB"
    if free < _LOW_BYTES:
        yield Finding("note", "memory", text, "a model takes 4 GB for each billion parameters; raise the limit")
    else:
        yield Finding("ok", "memory", text)
    cache = settings.model_cache
    disk = shutil.disk_usage(next(folder for folder in (cache, *cache.parents) if folder.exists())).free
    text = f"{cache}, with {disk / 1e9:.1f} GB free"
    if disk < _LOW_BYTES:
        yield Finding("note", "model cache", text, "use `ovbatch models remove`, or move it with OVBATCH_MODEL_CACHE")
    else:
        yield Finding("ok", "model cache", text)


def _server(settings: Settings) -> Finding:
    try:
        with connect(settings) as jobs:
            jobs.newest(1)
    except OvbatchError as error:
        return Finding("FAIL", "server", str(error), "check OVBATCH_URL, and that `ovbatch serve` is running")
    return Finding("ok", "server", "the one in OVBATCH_URL answers")


def _storage(backend: Backend) -> Finding:
    probe = f"doctor-{uuid.uuid4().hex}"
    try:
        backend.storage.write(probe, pa.py_buffer(b"probe"))
        with backend.storage.open(probe) as file:
            file.read()
        backend.storage.remove_file(probe)
    except OvbatchError as error:
        return Finding(
            "FAIL", "storage", str(error), "check OVBATCH_STORAGE_URL, its room, and the right to write there"
        )
    if not backend.database.is_sqlite and not backend.settings.storage_url:
        remedy = "workers on other machines cannot see it; set OVBATCH_STORAGE_URL to a shared folder or s3://"
        return Finding("note", "storage", backend.storage.location, remedy)
    return Finding("ok", "storage", backend.storage.location)


def _broker(backend: Backend) -> Finding:
    if backend.broker is None:
        return Finding("ok", "broker", "none is set, so `ovbatch run` does its own work")
    try:
        backend.broker.queue_length("doctor", "exact")
    except OvbatchError as error:
        return Finding("FAIL", "broker", str(error), "check OVBATCH_BROKER_URL, and that Redis is running")
    return Finding("ok", "broker", backend.broker.location)


def _workers(backend: Backend) -> Iterator[Finding]:
    service = JobService(backend)
    statuses = service.workers()
    alive = {worker.registration.id for worker in statuses if worker.is_alive and not worker.registration.problem}
    if backend.broker and not alive:
        yield Finding("FAIL", "workers", "none can work", "start one with: ovbatch worker --model MODEL")
    else:
        yield Finding("ok", "workers", f"{len(alive)} can work")
    for worker in statuses:
        if worker.registration.problem:
            text = f"{worker.registration.id}: {worker.registration.problem}"
            yield Finding("FAIL" if worker.is_alive else "note", "workers", text)
        elif not worker.is_alive:
            yield Finding("note", "workers", f"{worker.registration.id} is silent", "it died, or lost the database")
    running = [job for job in service.newest() if job.status is Status.IN_PROGRESS]
    for batch in service.describe(running):
        if batch.waiting_reason:
            yield Finding("note", "jobs", f"{batch.id} waits", batch.waiting_reason)
