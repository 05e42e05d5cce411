"""The commands that maintain the storage and the database."""

from typing import Annotated

import typer

from ovbatch.commands.workers import database_settings

app = typer.Typer()
database = typer.Typer(no_args_is_help=True, help="Look after the database.")
app.add_typer(database, name="db")


@app.command()
def gc(
    older_than: Annotated[
        float | None, typer.Option(min=0, metavar="DAYS", help="Also delete the jobs that ended this long ago.")
    ] = None,
    unknown_jobs: Annotated[
        bool,
        typer.Option(
            "--unknown-jobs", help="Also remove the jobs that this database does not know. They may be another's."
        ),
    ] = False,
) -> None:
    """Remove stray files, and old jobs if asked. It is safe while jobs run."""
    from ovbatch_core.backend import Backend
    from ovbatch_core.jobs.cleanup import collect_garbage

    with Backend(database_settings()) as backend:
        removed = collect_garbage(
            backend, None if older_than is None else older_than * 86_400, unknown_jobs=unknown_jobs
        )
    typer.echo(
        f"Removed {removed.jobs:,} old jobs, {removed.folders:,} stray folders and {removed.files:,} stray files."
    )
    if removed.kept:
        typer.echo(
            f"{backend.storage.location} holds {removed.kept:,} jobs that {backend.database.location} does not know, "
            "and they are left alone. Check OVBATCH_DATABASE_URL; if they are nobody's, pass --unknown-jobs.",
            err=True,
        )


@database.command()
def upgrade() -> None:
    """Bring the database's schema up to this version's. Several may start at once."""
    import ovbatch_migrations
    from ovbatch_core.backend import open_database
    from ovbatch_core.db.migrate import upgrade_schema

    opened = open_database(database_settings())
    try:
        found = upgrade_schema(opened)
    finally:
        opened.close()
    state = "already has" if found == ovbatch_migrations.HEAD else "now has"
    typer.echo(f"{opened.location} {state} schema {ovbatch_migrations.HEAD}.")
