"""Chooses a job's language engine: one where it can, so that the weights and the cache are held once."""

from ovbatch_core.domain.jobs import Job
from ovbatch_core.domain.requests import GenerationRequest
from ovbatch_core.protocol.kinds import KINDS
from ovbatch_worker.engines.base import is_greedy
from ovbatch_worker.engines.loader import EngineKind, ModelEngines, engine_kind
from ovbatch_worker.inference.plan import Plan


def on_one_engine(plans: list[Plan], engines: ModelEngines, job: Job, *, is_embedded: bool = False) -> list[Plan]:
    """Plain generation leaves the pipeline where the prefix cache engine is loaded, or will be for other rows."""
    if engines.model.kind != "language" or engines.model.state_values:
        return plans
    only_generates = all(KINDS[kind].generates for kind in job.kinds)
    is_needed = not only_generates or "prefix_cache" in map(_engine_of, plans)
    if not (is_needed or engines.is_loaded("prefix_cache") or (is_embedded and _is_pipeline_slower(plans, engines))):
        return plans
    plans = [plan.with_tasks(avoids_pipeline=True) if _can_leave_pipeline(plan) else plan for plan in plans]
    if "pipeline" not in map(_engine_of, plans):
        engines.unload_idle_pipeline()
    return plans


def _is_pipeline_slower(plans: list[Plan], engines: ModelEngines) -> bool:
    """The prefix cache shares every common token, where the pipeline shares whole blocks. But it samples on one core,
    so a worker that may get any job next starts with the pipeline."""
    are_greedy = all(isinstance(plan.request, GenerationRequest) and is_greedy(plan.request.sampling) for plan in plans)
    return are_greedy and engines.device.is_cpu and not engines.is_loaded("pipeline") and engines.can_cut_graph


def _engine_of(plan: Plan) -> EngineKind | None:
    return next(map(engine_kind, plan.tasks), None)


def _can_leave_pipeline(plan: Plan) -> bool:
    """The engines draw different random numbers, and a seed must give the same text whatever else the worker runs."""
    request = plan.request
    return isinstance(request, GenerationRequest) and (request.sampling.seed is None or is_greedy(request.sampling))
