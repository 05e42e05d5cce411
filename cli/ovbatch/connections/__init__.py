"""How the commands and the client reach jobs: through the database, or through a server."""
