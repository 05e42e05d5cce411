"""The worker: it prepares models, claims shards and runs their requests on OpenVINO."""

import os

# These libraries read the switches as they are imported, and only this package imports them.
os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
# Without it, transformers warns on every start that PyTorch is missing, which is by design here.
os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
