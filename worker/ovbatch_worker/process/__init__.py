"""The worker's main process: it starts and watches the runner, and renews its leases."""
