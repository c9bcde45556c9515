"""Asks the driver whether someone else is using the job's GPU."""

import shutil
import subprocess
import time

_BUSY_PERCENT = 10
_LOOKS = 4
_SECONDS_BETWEEN_LOOKS = 0.5  # The figure is a mean over up to a second, so it lags behind our own last run.


def is_used_by_others(uuid: str) -> bool:
    """Call this while no trial runs. A GPU that the driver says nothing about counts as free."""
    if not (uuid and shutil.which("nvidia-smi")):
        return False
    command = ["nvidia-smi", f"--id=GPU-{uuid}", "--query-gpu=utilization.gpu", "--format=csv,noheader,nounits"]
    for _ in range(_LOOKS):
        try:
            percent = int(subprocess.run(command, capture_output=True, timeout=10).stdout)
        except (OSError, ValueError, subprocess.TimeoutExpired):
            return False
        if percent < _BUSY_PERCENT:
            return False
        time.sleep(_SECONDS_BETWEEN_LOOKS)
    return True
