"""What Prometheus reads of the whole cluster: its work, its workers, and what each key has used."""

from collections import Counter
from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from ovbatch_api.state import AppState
from ovbatch_core.backend import Backend
from ovbatch_core.domain.teams import OPERATOR

_USAGE = {
    "rows": "Rows of jobs that workers have finished.",
    "requests": "Direct requests that were answered.",
    "input_tokens": "Of those rows and requests.",
    "output_tokens": "Of those rows and requests.",
}


class ClusterState(Collector):
    """Read from the database at each scrape, so every server reports the same."""

    def __init__(self, state: AppState) -> None:
        self._state = state

    def collect(self) -> Iterator[GaugeMetricFamily]:
        backend, served_models = self._state.backend, self._state.served_models()
        backlogs = {(backlog.model, backlog.precision): backlog for backlog in backend.workers.backlogs()}
        workers: Counter[tuple[str, str]] = Counter(
            {
                (served.model, served.precision): served_models.able_worker_count(served)
                for served in served_models.served
            }
        )
        gauges = [
            ("waiting_rows", "Rows that no worker holds.", Counter({k: b.rows for k, b in backlogs.items()})),
            ("waiting_shards", "Shards that no worker holds.", Counter({k: b.shards for k, b in backlogs.items()})),
            ("leased_shards", "Shards that workers hold.", Counter({k: b.leased_shards for k, b in backlogs.items()})),
            ("waiting_requests", "Direct requests with no answer yet.", backend.direct_requests.unanswered()),
            ("workers", "Living workers that report no problem.", workers),
        ]
        for name, meaning, counts in gauges:
            gauge = GaugeMetricFamily(f"ovbatch_{name}", meaning, labels=("model", "precision"))
            # An autoscaler needs a zero where there is no work, and not a missing series.
            for key in sorted({*workers, *backlogs}):
                gauge.add_metric(key, counts[key])
            yield gauge
        jobs = GaugeMetricFamily("ovbatch_jobs", "Jobs in the database.", labels=("status",))
        for status, count in sorted(backend.jobs.count_by_status().items()):
            jobs.add_metric((status,), count)
        yield jobs


class UsageByKey(Collector):
    """Of the keys that the backend's team may see. The operator's own use has the empty name."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def collect(self) -> Iterator[Metric]:
        usage = {key: used for key, used in self._backend.usage.by_team_and_model().items() if self._is_seen(key[0])}
        for name, meaning in _USAGE.items():
            counter = CounterMetricFamily(f"ovbatch_key_{name}", meaning, labels=("key", "model"))
            for labels, used in usage.items():
                counter.add_metric(labels, getattr(used, name))
            yield counter
        waiting = GaugeMetricFamily("ovbatch_key_waiting_rows", "Rows with no result yet.", labels=("key",))
        for team, rows in sorted(self._backend.teams.waiting_rows().items()):
            if self._is_seen(team):
                waiting.add_metric((team,), rows)
        yield waiting

    def _is_seen(self, team: str) -> bool:
        return self._backend.team in (OPERATOR, team)
