"""Direct requests. Each is a row that holds its body and then its answer, for as long as its caller waits."""

import json
import uuid
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import sqlalchemy as sa
from pydantic import ConfigDict, TypeAdapter

from ovbatch_core.jobs import Offer
from ovbatch_core.json_text import dump_json
from ovbatch_core.literals import Precision
from ovbatch_core.results import Result
from ovbatch_core.rows import Fields
from ovbatch_core.store.database import Database
from ovbatch_core.store.tables import calls, workers

_ANSWER = TypeAdapter(list[Result], config=ConfigDict(ser_json_bytes="base64", val_json_bytes="base64"))


@dataclass(frozen=True)
class Call:
    id: str
    model: str
    precision: Precision
    url: str
    body: Fields
    crashes: int  # how often an engine died while it held this call


class Calls:
    def __init__(self, database: Database, lease_seconds: float) -> None:
        self._database = database
        self._now = database.now
        self._lease_seconds = lease_seconds

    def place(self, model: str, precision: Precision, url: str, body: Fields) -> str:
        """The caller must `renew` it within each lease, and `remove` it at the end."""
        call_id = uuid.uuid4().hex
        values = {"id": call_id, "model": model, "precision": precision, "url": url, "body": dump_json(body)}
        times = {"created_at": self._now, "expires_at": self._now + self._lease_seconds}
        self._database.change(calls.insert().values(**values, **times))
        return call_id

    def renew(self, call_ids: Collection[str]) -> None:
        self._database.change(
            calls.update().where(calls.c.id.in_(call_ids)).values(expires_at=self._now + self._lease_seconds)
        )

    def answers(self, call_ids: Collection[str]) -> dict[str, Result | None]:
        """None for a call that still waits. One that is left out has expired."""
        with self._database.reading() as connection:
            rows = connection.execute(sa.select(calls.c.id, calls.c.answer).where(calls.c.id.in_(call_ids)))
            return {call_id: _ANSWER.validate_json(answer)[0] if answer else None for call_id, answer in rows}

    def remove(self, call_id: str) -> None:
        """A worker that holds it stops after its present step."""
        self._database.change(calls.delete().where(calls.c.id == call_id))

    def open_to(self, owner: str, offers: Sequence[Offer]) -> dict[str, bool]:
        """The unanswered calls that the owner holds (True) or could claim (False), oldest first."""
        servable = sa.or_(
            *((calls.c.model == offer.model) & (calls.c.precision == offer.precision) for offer in offers)
        )
        mine = calls.c.owner == owner
        query = sa.select(calls.c.id, calls.c.owner).where(calls.c.answer.is_(None), servable)
        with self._database.reading() as connection:
            rows = connection.execute(query.where(mine | calls.c.owner.is_(None)).order_by(calls.c.created_at))
            return {call_id: holder is not None for call_id, holder in rows}

    def claim(self, owner: str, call_ids: Collection[str]) -> list[Call]:
        """Those of the calls that no other worker has taken."""
        free = calls.c.id.in_(call_ids) & (sa.func.coalesce(calls.c.owner, owner) == owner)
        with self._database.writing() as connection:
            rows = connection.execute(calls.update().where(free).values(owner=owner).returning(calls)).all()
        rows = sorted(rows, key=lambda row: row.created_at)
        return [Call(row.id, row.model, row.precision, row.url, json.loads(row.body), row.crashes) for row in rows]

    def answer(self, owner: str, call_id: str, result: Result) -> None:
        held = (calls.c.id == call_id) & (calls.c.owner == owner)
        self._database.change(calls.update().where(held).values(answer=_ANSWER.dump_json([result])))

    def release(self, owner: str, *, after_crash: bool = False) -> bool:
        """Returns whether the owner held any."""
        held = (calls.c.owner == owner) & calls.c.answer.is_(None)
        return self._database.change(
            calls.update().where(held).values(owner=None, crashes=calls.c.crashes + int(after_crash))
        )

    def sweep(self) -> None:
        """Drops the calls whose caller has died, and frees those whose worker has."""
        alive = sa.select(workers.c.id).where(workers.c.heartbeat_at > self._now - self._lease_seconds)
        self._database.change(calls.delete().where(calls.c.expires_at < self._now))
        orphaned = calls.c.owner.is_not(None) & calls.c.owner.not_in(alive) & calls.c.answer.is_(None)
        self._database.change(calls.update().where(orphaned).values(owner=None))

    def unanswered(self) -> Counter[tuple[str, str]]:
        """Of all servers, by model and precision."""
        served = (calls.c.model, calls.c.precision)
        query = sa.select(*served, sa.func.count()).where(calls.c.answer.is_(None)).group_by(*served)
        with self._database.reading() as connection:
            return Counter({(model, precision): count for model, precision, count in connection.execute(query)})
