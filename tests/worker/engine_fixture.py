"""A model's engines in this process, with no job around them."""

from ovbatch_core.domain.jobs import JobOptions
from ovbatch_core.errors import RowError
from ovbatch_core.protocol import kinds
from ovbatch_core.protocol.openai import endpoints, responses
from ovbatch_core.settings import read_settings
from ovbatch_worker.engines.device import Device
from ovbatch_worker.engines.loader import ModelEngines
from ovbatch_worker.inference.executor import Executor
from ovbatch_worker.inference.planner import Planner
from ovbatch_worker.models.cache import prepare


class EngineFixture:
    def __init__(self, model, folder, **device):
        self.engines = ModelEngines(prepare(model, read_settings().model_cache), Device(**device))
        self.tokenizer = self.engines.tokenizer
        self.executor = Executor()
        self.outcomes = []  # of the requests that finished since the last `answer` began
        self._keys = 0

    def plan(self, request, **options):
        self._keys += 1
        return Planner(self.engines.model, self.tokenizer, JobOptions(**options)).plan(request, f"row {self._keys}")

    def launch(self, plan, answers, key):
        def on_done(answer, outcomes):
            answers[key] = answer
            self.outcomes += outcomes

        return self.executor.submit(plan, self.engines, on_done)

    def finish(self):
        while self.executor.is_busy:
            self.executor.step()

    def answer(self, *requests, **options):
        """A Result or a RowError for each request, all run together."""
        answers, self.outcomes = {}, []
        for index, request in enumerate(requests):
            try:
                self.launch(self.plan(request, **options), answers, index)
            except RowError as error:
                answers[index] = error
        self.finish()
        return [answers[index] for index in range(len(requests))]

    def rows(self, *rows, **options):
        return self.answer(*(kinds.parse_row(row, JobOptions(**options)) for row in rows), **options)

    def post(self, endpoint, **body):
        """OpenAI's response body."""
        (result,) = self.answer(endpoint.parse(body, JobOptions()))
        if isinstance(result, RowError):
            raise result
        return endpoint.render(responses.Reply(body, result, "1", "m", 0))

    def complete(self, **body):
        return self.post(endpoints.COMPLETIONS, **body)

    def chat(self, **body):
        return self.post(endpoints.CHAT, **body)

    @property
    def computed_tokens(self):
        return sum(outcome.computed_tokens for outcome in self.outcomes)
