"""The direct requests in a runner's hands. It looks for them between steps, and they go before all shards."""

from collections.abc import Callable, Sequence
from functools import partial

from ovbatch_core.db.direct_requests import DirectRequest, DirectRequests
from ovbatch_core.domain.jobs import JobOptions, ModelVersion
from ovbatch_core.domain.results import Result
from ovbatch_core.errors import ErrorCode, RowError
from ovbatch_core.protocol.openai.endpoints import parse_body
from ovbatch_worker.engines.base import Outcome
from ovbatch_worker.engines.loader import ModelEngines
from ovbatch_worker.inference.executor import ActiveRequest, Executor
from ovbatch_worker.inference.planner import Planner
from ovbatch_worker.shared_state import Phase, RunnerState

# A call never runs alone, so a crash may be another row's fault; but its caller cannot wait for a search.
_MAX_CRASHES = 2
# A worker takes this many at a step and leaves the rest to others, or to its next step.
_CLAIMED_AT_ONCE = 32


class DirectRequestHandler:
    def __init__(
        self, owner: str, executor: Executor, state: RunnerState, engines_for: Callable[[str, str], ModelEngines]
    ) -> None:
        self._owner = owner
        self._executor = executor
        self._state = state
        self._engines_for = engines_for
        self._in_flight: dict[str, ActiveRequest] = {}
        self._unsent: dict[str, Result] = {}

    @property
    def is_busy(self) -> bool:
        return bool(self._in_flight or self._unsent)

    def tend(self, direct_requests: DirectRequests, versions: Sequence[ModelVersion]) -> None:
        """Sends the answers that are ready, drops the calls whose caller has left, and starts new ones."""
        for request_id, result in list(self._unsent.items()):
            direct_requests.answer(self._owner, request_id, result)
            del self._unsent[request_id]
        unanswered = direct_requests.open_to(self._owner, versions)
        for request_id in [request_id for request_id in self._in_flight if not unanswered.get(request_id)]:
            self._executor.cancel(self._in_flight.pop(request_id))
        if new := [request_id for request_id in unanswered if request_id not in self._in_flight]:
            for call in direct_requests.claim(self._owner, new[:_CLAIMED_AT_ONCE]):
                with self._state.during(Phase.COMPUTING):
                    self._launch(call)

    def _launch(self, call: DirectRequest) -> None:
        engines = self._engines_for(call.model, call.precision)
        try:
            if call.crashes >= _MAX_CRASHES:
                raise RowError(ErrorCode.ENGINE_CRASHED, "the engine crashed or hung twice while it held this request")
            request = parse_body(call.url, call.body, JobOptions())
            plan = Planner(engines.model, engines.tokenizer, None).plan(request, call.id).urgent()
        except RowError as error:
            self._on_done(call.id, error, ())
        else:
            active = self._in_flight[call.id] = ActiveRequest(plan, engines, partial(self._on_done, call.id))
            self._executor.launch(active)

    def _on_done(self, request_id: str, answer: Result | RowError, _outcomes: Sequence[Outcome]) -> None:
        self._in_flight.pop(request_id, None)
        self._unsent[request_id] = Result.failure(0, None, answer) if isinstance(answer, RowError) else answer
