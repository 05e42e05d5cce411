"""The URL of a database of the user's, to read rows from or to load results into."""

from contextlib import suppress
from typing import Any

import sqlalchemy as sa

from ovbatch_core.errors import UsageError


class DatabaseUrl:
    def __init__(self, text: str, named: str) -> None:
        """`named` is what the error calls it. No error quotes the text."""
        url = None
        with suppress(sa.exc.ArgumentError, ValueError):
            url = sa.make_url(text)
        if url is None or url.get_backend_name() not in ("postgresql", "postgres", "sqlite") or not url.database:
            raise UsageError(f"{named} must be postgresql://USER@HOST/NAME or sqlite:///FILE")
        self.is_sqlite = url.get_backend_name() == "sqlite"
        if not self.is_sqlite and "@" in f"{url.host}{url.database}":
            raise UsageError(f"{named} has more than one @; in a password, write it as %40")
        self._url, self.database = url, url.database
        secrets = [name for name in url.query if "password" in name]
        self.has_password = bool(url.password or secrets)
        self._public = url.difference_update_query(secrets)

    def __str__(self) -> str:
        return self._public.render_as_string(hide_password=True)

    @property
    def without_password(self) -> str:
        return self._public._replace(password=None).render_as_string()

    def postgres_arguments(self) -> dict[str, Any]:
        """In parts, since SQLAlchemy and libpq escape a URL differently."""
        parts = self._url.translate_connect_args(username="user", database="dbname")
        return {"connect_timeout": 10, **parts, **self._url.query}
