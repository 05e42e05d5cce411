"""The groups of flags that commands share."""
