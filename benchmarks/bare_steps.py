"""Times a training program by its calls of `backward`, with nothing of stepscope in the process.

    python benchmarks/bare_steps.py FILE SECONDS CALLS SCRIPT [ARGS...]

It stops the program after that many seconds of training or that many calls, and writes the calls' times to FILE.
"""

import json
import os
import runpy
import sys
import time

import torch

_WARMUP_CALLS = 5


def main() -> None:
    file, seconds, calls, script = sys.argv[1], float(sys.argv[2]), int(sys.argv[3]), sys.argv[4]
    backward, ticks = torch.Tensor.backward, []

    def timed(*args, **kwargs):
        backward(*args, **kwargs)
        ticks.append(time.perf_counter_ns())
        if len(ticks) >= calls or (len(ticks) > 4 * _WARMUP_CALLS and ticks[-1] - ticks[_WARMUP_CALLS] > seconds * 1e9):
            with open(file, "w") as output:
                json.dump(ticks, output)
            os._exit(0)

    torch.Tensor.backward = timed
    sys.argv[:], sys.path[0] = sys.argv[4:], os.path.dirname(os.path.abspath(script))
    runpy.run_path(script, run_name="__main__")


if __name__ == "__main__":
    main()
