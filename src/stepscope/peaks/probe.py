"""Times matrix products and memory traffic, and prints the best rates as JSON.

A measurement runs in a separate process and takes a few seconds, most of them to import torch. It is ended after 60 s.

For each precision, a square matrix product is grown until it takes 3 ms, so a precision that the hardware lacks costs
no more time than the others. Bandwidth comes from copying and negating 256 MiB or more. All of these are then timed in
turn for 1.2 s, and the best time of each counts.

A measured peak is what torch reached, which is less than a data sheet promises. An operator whose data stays in the
processor's caches can exceed the measured bandwidth. Each rank of a CPU job gets the peak that its threads would have
on an idle machine.

Threads that must share their cores wait for each other, and together reach far less than one alone. So if other
processes take more than a fifth of the cores, one thread is timed as well, and its FLOP rates are multiplied by the
number of cores. Bandwidth is not scaled, so it can come out too low. The peak's name then ends in "estimated while
busy".

The measurement of a GPU has never been run on one.
"""

# This script is run by path. It imports nothing of stepscope, which the job's interpreter need not have. It reads from
# its input what to measure, so it can be started before that is known.

import contextlib
import json
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

if __name__ == "__main__":
    signal.pthread_sigmask(signal.SIG_SETMASK, ())  # The launcher blocks signals, and that is inherited.
    signal.alarm(60)  # Whoever waits for this process may be killed, and then cannot end it.

import torch as _torch

torch: Any = _torch

_SECONDS = 1.2  # In half a second, the best bandwidth is up to a third lower.
# A sample is long enough to reach full speed, and short enough to fit between two turns of another process.
_SAMPLE_SECONDS = 0.003
_SIZES = (64, 128, 192, 256, 384, 512, 768, 1024, 1536, 2048, 3072, 4096, 6144, 8192)
_QUIET_SHARE = 0.8

_Call = Callable[[], object]


class _Trial(NamedTuple):
    figure: str
    amount: float  # FLOPs or bytes of one call
    call: _Call
    calls: int = 1


class Probe:
    def __init__(self, device: Any) -> None:
        self._device = device
        self._is_gpu = device.type == "cuda"

    def measure(self, duration: float) -> tuple[dict[str, float], bool]:
        """Return the best rates, and whether other processes took some of the cores meanwhile."""
        trials: list[_Trial] = []
        for precision, product in self._products():
            with contextlib.suppress(RuntimeError, AttributeError, TypeError):  # This device or torch lacks it.
                trials += self._sized(precision, product)
        with contextlib.suppress(RuntimeError):  # The device may be out of memory.
            trials += self._traffic()
        best: dict[str, float] = {}
        elapsed = computed = 0.0
        deadline = time.perf_counter() + duration
        # Trials take turns, so that a disturbance costs every figure a few samples and no figure all of them.
        while trials and time.perf_counter() < deadline:
            for trial in trials:
                before = time.process_time()
                seconds = self._time(trial)
                best[trial.figure] = max(best.get(trial.figure, 0), trial.amount * trial.calls / seconds)
                if trial.figure == "fp32":
                    elapsed, computed = elapsed + seconds, computed + time.process_time() - before
        return best, not self._is_gpu and computed < _QUIET_SHARE * _cores() * elapsed

    def _time(self, trial: _Trial) -> float:
        if self._is_gpu:
            torch.set_float32_matmul_precision("high" if trial.figure == "tf32" else "highest")
            torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(trial.calls):
            trial.call()
        if self._is_gpu:
            torch.cuda.synchronize()
        return time.perf_counter() - start

    def _sized(self, precision: str, product: Callable[[int], _Call]) -> list[_Trial]:
        """Grow the product from a tiny size, since a precision without hardware can be a thousand times slower."""
        for size in _SIZES:
            trial = _Trial(precision, 2 * size**3, product(size))
            seconds = self._time(trial)
            # A first call loads code and any call can be interrupted, so a slow one is not believed at once.
            for _ in range(3):
                if seconds >= _SAMPLE_SECONDS:
                    seconds = min(seconds, self._time(trial))
            if seconds >= _SAMPLE_SECONDS:
                break
        return [trial._replace(calls=max(1, int(_SAMPLE_SECONDS / seconds)))]

    def _products(self) -> Iterator[tuple[str, Callable[[int], _Call]]]:
        types = {"fp32": torch.float32, "fp64": torch.float64, "fp16": torch.float16, "bf16": torch.bfloat16}
        if self._is_gpu and not torch.version.hip and torch.cuda.get_device_capability() >= (8, 0):
            types["tf32"] = torch.float32
        for precision, dtype in types.items():
            yield precision, partial(self._product, dtype, True)
            yield precision, partial(self._product, dtype, False)
        if self._is_gpu:
            yield "int8", self._integer_product
            yield "fp8", self._scaled_product
        else:
            # Convolutions use another library than products, which is the faster on some processors.
            yield "fp32", self._pointwise_convolution

    def _matrix(self, size: int, dtype: Any) -> Any:
        return torch.rand(size, size, device=self._device).to(dtype)

    def _product(self, dtype: Any, transposed: bool, size: int) -> _Call:
        left, right = self._matrix(size, dtype), self._matrix(size, dtype)
        return partial(torch.mm, left, right.T if transposed else right, out=torch.empty_like(left))

    def _pointwise_convolution(self, size: int) -> _Call:
        image = self._matrix(size, torch.float32).view(1, 8, size // 8, size).permute(0, 3, 1, 2)
        return partial(torch.conv2d, image, self._matrix(size, torch.float32).view(size, size, 1, 1))

    def _integer_product(self, size: int) -> _Call:
        left, right = torch.randint(-8, 8, (2, size, size), dtype=torch.int8, device=self._device)
        return partial(torch._int_mm, left, right.T)

    def _scaled_product(self, size: int) -> _Call:
        left, right = self._matrix(size, torch.float8_e4m3fn), self._matrix(size, torch.float8_e4m3fn)
        one = torch.ones((), device=self._device)
        return partial(
            torch._scaled_mm, left, right.T, scale_a=one, scale_b=one, out_dtype=torch.bfloat16, use_fast_accum=True
        )

    def _traffic(self) -> list[_Trial]:
        """Make trials that move more memory than the caches hold, which grow with the cores."""
        if self._is_gpu:
            size = min(1 << 30, torch.cuda.mem_get_info()[0] // 2 >> 20 << 20)
        else:
            size = min(max(torch.get_num_threads() << 25, 1 << 28), 1 << 31)
        values = torch.ones(size // 4, device=self._device)
        first, second = values.chunk(2)
        calls = 8 if self._is_gpu else 1
        return [
            _Trial("bandwidth", 2 * size, values.neg_, calls),
            _Trial("bandwidth", size, partial(first.copy_, second), calls),
        ]


def _cores() -> int:
    return int(min(torch.get_num_threads(), len(os.sched_getaffinity(0))))


def _choose_gpu(wanted: dict[str, Any]) -> dict[str, Any]:
    if not torch.cuda.is_available():
        sys.exit("torch sees no GPU here")
    for number in range(torch.cuda.device_count()):
        gpu = torch.cuda.get_device_properties(number)
        found = {"name": gpu.name, "multiprocessors": gpu.multi_processor_count}
        if all(wanted[key] in (None, value) for key, value in found.items()):
            torch.cuda.set_device(number)
            return found | {"memory_bytes": gpu.total_memory}
    sys.exit("torch sees no such GPU here")


def main(wanted: dict[str, Any]) -> None:
    if wanted["kind"] == "gpu":
        found, device = _choose_gpu(wanted), torch.device("cuda")
    else:
        torch.set_num_threads(wanted["threads"] or torch.get_num_threads())
        found, device = {"threads": torch.get_num_threads()}, torch.device("cpu")
    flops, disturbed = Probe(device).measure(_SECONDS)
    if disturbed and torch.get_num_threads() > 1:
        # Threads that wait for one another lose nine tenths of their rate on busy cores, and a lone one loses nothing.
        cores = _cores()
        torch.set_num_threads(1)
        for figure, rate in Probe(device).measure(_SECONDS / 2)[0].items():
            flops[figure] = max(flops.get(figure, 0), rate if figure == "bandwidth" else rate * cores)
    bandwidth = flops.pop("bandwidth", None)
    figures = {"flops": flops, "bandwidth": bandwidth, "disturbed": disturbed}
    print(json.dumps({**wanted, **found, "torch_version": str(torch.__version__), **figures}), flush=True)


if __name__ == "__main__":
    main(json.load(sys.stdin))
    os._exit(0)  # torch is slow to shut down.
