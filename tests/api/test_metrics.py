from types import SimpleNamespace

from ovbatch_api.metrics import ClusterState
from ovbatch_api.services.models import ServedModels
from ovbatch_core.domain.workers import Registration


def test_a_worker_that_cannot_work_is_not_counted(cli):
    with cli.backend() as backend:
        for name, precision, problem in [("a", "exact", "no room"), ("b", "int8", "no room"), ("c", "int8", None)]:
            worker = Registration(
                id=name, model="m", precision=precision, fingerprint="f", device="CPU", problem=problem
            )
            backend.workers.register(name, [worker])
        served_models = ServedModels([], [], backend.workers.statuses())
        gauges = ClusterState(SimpleNamespace(backend=backend, served_models=lambda: served_models)).collect()
        (workers,) = (gauge for gauge in gauges if gauge.name == "ovbatch_workers")
    assert {sample.labels["precision"]: sample.value for sample in workers.samples} == {"exact": 0, "int8": 1}
    assert served_models.find("m").precision == "int8"
