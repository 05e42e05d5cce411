"""Finds the likely reason why OpenVINO sees no GPU."""

import ctypes
import os
import sys
from pathlib import Path


def why_no_gpu() -> str:
    if sys.platform == "linux":
        try:
            ctypes.CDLL("libOpenCL.so.1")
        except OSError:
            return f"{_driver_advice()}; the OpenCL loader is missing too (ocl-icd-libopencl1)"
    return _driver_advice()


def _driver_advice() -> str:
    if Path("/dev/dxg").exists():
        return "under WSL, install Intel's Windows driver and, inside Linux, its compute runtime (intel-opencl-icd)"
    nodes = list(Path("/dev/dri").glob("renderD*"))
    if sys.platform == "linux" and not nodes:
        return "there is no /dev/dri, so the machine has no Intel GPU or its driver, or a container was not given it"
    if nodes and not any(os.access(node, os.R_OK | os.W_OK) for node in nodes):
        return f"this user may not open {nodes[0]}; add it to the group that owns that file, usually render"
    return "OpenVINO needs an Intel GPU with its compute runtime (on Linux, intel-opencl-icd)"
