"""Results loaded into a table of the user's database."""
