"""`ovbatch selftest`: every kind of row on a device, against the CPU."""
