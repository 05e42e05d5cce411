"""Keeps a job on one language engine, so that it holds the weights and the cache once."""

from ovbatch_core.domain.jobs import Job
from ovbatch_core.domain.requests import GenerationRequest
from ovbatch_core.protocol.kinds import KINDS
from ovbatch_worker.engines.base import is_greedy
from ovbatch_worker.engines.loader import EngineKind, ModelEngines, engine_kind
from ovbatch_worker.inference.plan import Plan


def on_one_engine(plans: list[Plan], engines: ModelEngines, job: Job) -> list[Plan]:
    """Plain generation leaves the pipeline where the prefix cache engine is loaded, or will be for other rows."""
    if engines.model.kind != "language" or engines.model.state_values:
        return plans
    only_generates = all(KINDS[kind].generates for kind in job.kinds)
    is_needed = not only_generates or "prefix_cache" in map(_engine_of, plans)
    if not (is_needed or engines.is_loaded("prefix_cache")):
        return plans
    plans = [plan.with_tasks(avoids_pipeline=True) if _can_leave_pipeline(plan) else plan for plan in plans]
    if "pipeline" not in map(_engine_of, plans):
        engines.unload_idle_pipeline()
    return plans


def _engine_of(plan: Plan) -> EngineKind | None:
    return next(map(engine_kind, plan.tasks), None)


def _can_leave_pipeline(plan: Plan) -> bool:
    """The engines draw different random numbers, and a seed must give the same text whatever else the worker runs."""
    request = plan.request
    return isinstance(request, GenerationRequest) and (request.sampling.seed is None or is_greedy(request.sampling))
