"""Direct requests. Each is a row that holds its body and then its answer, for as long as its caller waits."""

import json
import uuid
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import sqlalchemy as sa
from pydantic import ConfigDict, TypeAdapter

from ovbatch_core.constants import Precision
from ovbatch_core.db.connection import Database
from ovbatch_core.db.tables import direct_requests, workers
from ovbatch_core.domain.jobs import ModelVersion
from ovbatch_core.domain.results import Result
from ovbatch_core.domain.rows import Fields
from ovbatch_core.json_codec import dump_json

_ANSWER = TypeAdapter(list[Result], config=ConfigDict(ser_json_bytes="base64", val_json_bytes="base64"))


@dataclass(frozen=True)
class DirectRequest:
    id: str
    model: str
    precision: Precision
    url: str
    body: Fields
    crashes: int  # how often an engine died while it held this call


class DirectRequests:
    def __init__(self, database: Database, lease_seconds: float) -> None:
        self._database = database
        self._now = database.now
        self._lease_seconds = lease_seconds

    def place(self, model: str, precision: Precision, url: str, body: Fields) -> str:
        """The caller must `renew` it within each lease, and `remove` it at the end."""
        request_id = uuid.uuid4().hex
        values = {"id": request_id, "model": model, "precision": precision, "url": url, "body": dump_json(body)}
        times = {"created_at": self._now, "expires_at": self._now + self._lease_seconds}
        self._database.change(direct_requests.insert().values(**values, **times))
        return request_id

    def renew(self, request_ids: Collection[str]) -> None:
        self._database.change(
            direct_requests.update()
            .where(direct_requests.c.id.in_(request_ids))
            .values(expires_at=self._now + self._lease_seconds)
        )

    def answers(self, request_ids: Collection[str]) -> dict[str, Result | None]:
        """None for a call that still waits. One that is left out has expired."""
        with self._database.reading() as connection:
            rows = connection.execute(
                sa.select(direct_requests.c.id, direct_requests.c.answer).where(direct_requests.c.id.in_(request_ids))
            )
            return {request_id: _ANSWER.validate_json(answer)[0] if answer else None for request_id, answer in rows}

    def remove(self, request_id: str) -> None:
        """A worker that holds it stops after its present step."""
        self._database.change(direct_requests.delete().where(direct_requests.c.id == request_id))

    def open_to(self, owner: str, versions: Sequence[ModelVersion]) -> dict[str, bool]:
        """The unanswered calls that the owner holds (True) or could claim (False), oldest first."""
        servable = sa.or_(
            *(
                (direct_requests.c.model == version.model) & (direct_requests.c.precision == version.precision)
                for version in versions
            )
        )
        mine = direct_requests.c.owner == owner
        query = sa.select(direct_requests.c.id, direct_requests.c.owner).where(
            direct_requests.c.answer.is_(None), servable
        )
        with self._database.reading() as connection:
            rows = connection.execute(
                query.where(mine | direct_requests.c.owner.is_(None)).order_by(direct_requests.c.created_at)
            )
            return {request_id: holder is not None for request_id, holder in rows}

    def claim(self, owner: str, request_ids: Collection[str]) -> list[DirectRequest]:
        """Those of the calls that no other worker has taken."""
        free = direct_requests.c.id.in_(request_ids) & (sa.func.coalesce(direct_requests.c.owner, owner) == owner)
        with self._database.writing() as connection:
            rows = connection.execute(
                direct_requests.update().where(free).values(owner=owner).returning(direct_requests)
            ).all()
        rows = sorted(rows, key=lambda row: row.created_at)
        return [
            DirectRequest(row.id, row.model, row.precision, row.url, json.loads(row.body), row.crashes) for row in rows
        ]

    def answer(self, owner: str, request_id: str, result: Result) -> None:
        held = (direct_requests.c.id == request_id) & (direct_requests.c.owner == owner)
        self._database.change(direct_requests.update().where(held).values(answer=_ANSWER.dump_json([result])))

    def release(self, owner: str, *, after_crash: bool = False) -> bool:
        """Returns whether the owner held any."""
        held = (direct_requests.c.owner == owner) & direct_requests.c.answer.is_(None)
        return self._database.change(
            direct_requests.update()
            .where(held)
            .values(owner=None, crashes=direct_requests.c.crashes + int(after_crash))
        )

    def sweep(self) -> None:
        """Drops the calls whose caller has died, and frees those whose worker has."""
        alive = sa.select(workers.c.id).where(workers.c.heartbeat_at > self._now - self._lease_seconds)
        self._database.change(direct_requests.delete().where(direct_requests.c.expires_at < self._now))
        orphaned = (
            direct_requests.c.owner.is_not(None)
            & direct_requests.c.owner.not_in(alive)
            & direct_requests.c.answer.is_(None)
        )
        self._database.change(direct_requests.update().where(orphaned).values(owner=None))

    def unanswered(self) -> Counter[tuple[str, str]]:
        """Of all servers, by model and precision."""
        served = (direct_requests.c.model, direct_requests.c.precision)
        query = sa.select(*served, sa.func.count()).where(direct_requests.c.answer.is_(None)).group_by(*served)
        with self._database.reading() as connection:
            return Counter({(model, precision): count for model, precision, count in connection.execute(query)})
