"""What a user is told of a model: what it is, how it is prepared, and what it takes in memory."""

from dataclasses import dataclass

from ovbatch_worker.models.prepared import Kind, PreparedModel

ROUTE_FILE = "route.txt"


@dataclass(frozen=True)
class Overview:
    """Before the model is prepared, the sizes are estimates."""

    architecture: str
    kind: Kind
    route: str | None  # None where the cache did not record it
    is_hybrid: bool
    parameter_count: int
    weight_bytes: int
    """As in PreparedModel."""
    kv_values_per_token: int

    @classmethod
    def of(cls, model: PreparedModel) -> "Overview":
        route = model.folder / ROUTE_FILE
        return cls(
            architecture=model.architecture,
            kind=model.kind,
            route=route.read_text() if route.exists() else None,
            is_hybrid=bool(model.state_values),
            parameter_count=model.parameter_count,
            weight_bytes=model.weight_bytes,
            kv_values_per_token=model.kv_values_per_token,
        )
