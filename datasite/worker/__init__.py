"""The sandboxed process in which a job runs, and the daemon's interface to it."""

WORKER_MODULE = "datasite.worker.main"
