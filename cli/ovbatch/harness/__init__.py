"""The backend through which lm-evaluation-harness runs on ovbatch."""

import os

# Otherwise the harness's libraries report each data set and metric, even a local one, to a download counter.
os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")
