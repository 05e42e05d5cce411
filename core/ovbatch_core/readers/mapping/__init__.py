"""From the columns that an input has to the fields that a request needs."""
