"""One step of ResNet-50 under DDP, written as torch.profiler writes it with `record_shapes=True`.

The times are made up. The links, the mix of events and their size follow a real trace of DDP on an A100.
"""

import json
import math
import random
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count

Shape = list[int]
Layer = tuple[str, Shape, list[Shape]]  # its kind, and the shapes of its input and its parameters

_PID, _MAIN, _AUTOGRAD = 2910249, 2910249, 2919752
_COMPUTE, _COMMUNICATION = 7, 20
_EVALUATE = "autograd::engine::evaluate_function: "
_HEADER = {
    "schemaVersion": 1,
    "deviceProperties": [
        {"id": 0, "name": "NVIDIA A100-SXM4-40GB", "totalGlobalMem": 42297524224, "computeMajor": 8, "numSms": 108}
    ],
    "distributedInfo": {"backend": "nccl", "rank": 0, "world_size": 2},
    "record_shapes": 1,
    "displayTimeUnit": "ms",
    "baseTimeNanoseconds": 1711964646000000000,
}
# For each kind of layer: its operators from the outermost in, its autograd node, and that node's operators.
_LAYERS = {
    "conv": (
        ("conv2d", "convolution", "_convolution", "cudnn_convolution"),
        "ConvolutionBackward0",
        ("convolution_backward",),
    ),
    "norm": (
        ("batch_norm", "_batch_norm_impl_index", "cudnn_batch_norm"),
        "CudnnBatchNormBackward0",
        ("cudnn_batch_norm_backward",),
    ),
    "relu": (("relu_", "clamp_min_"), "ReluBackward0", ("threshold_backward",)),
    "add": (("add_",), "AddBackward0", ("add_",)),
}
_CUDNN_QUERIES = (
    "cudaEventRecord",
    "cudaStreamIsCapturing",
    "cudaStreamGetPriority",
    "cudaDeviceGetStreamPriorityRange",
    "cudaFuncSetAttribute",
    "cudaFuncSetAttribute",
    "cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags",
)
_KERNEL = (
    "void at::native::vectorized_elementwise_kernel<4, at::native::{0}_kernel_impl(at::TensorIteratorBase&)::"
    "{{lambda(float, float)#1}}, at::detail::Array<char*, 3> >(int, at::native::{0}_kernel_impl("
    "at::TensorIteratorBase&)::{{lambda(float, float)#1}}, at::detail::Array<char*, 3>)"
)


class _Trace:
    def __init__(self, wait_ns: int) -> None:
        self.wait_ns = wait_ns
        self.events: list[str] = []
        self.thread = _MAIN
        self.now = 4458676416431_397
        self.free_at = dict.fromkeys((_COMPUTE, _COMMUNICATION), 0)
        self._random = random.Random(0)
        self._ids = count(1)
        self._open: list[int] = []
        self._reduced_at = 0

    @contextmanager
    def span(self, name: str, *shapes: Shape, category: str = "cpu_op", links: dict | None = None) -> Iterator[None]:
        number, start, place = next(self._ids), self._work(), len(self.events)
        args = {"External id": number, "Record function id": 0, **(links or {})}
        if shapes:
            args |= {
                "Concrete Inputs": [""] * len(shapes),
                "Input type": ["float"] * len(shapes),
                "Input Strides": [[math.prod(shape[axis + 1 :]) for axis in range(len(shape))] for shape in shapes],
                "Input Dims": shapes,
            }
        self._open.append(number)
        yield
        self._open.pop()
        args["Ev Idx"] = number - 1
        self.events.insert(place, _complete(category, name, _PID, self.thread, start, self._work(), args))

    def operator(self, names: tuple[str, ...], *shapes: Shape, links: dict | None = None) -> None:
        """Operators that each call the next, of which the last launches a kernel."""
        with self.span(f"aten::{names[0]}", *shapes, links=links):
            if names[1:]:
                self.operator(names[1:], *shapes)
                return
            if "conv" in names[0] or "norm" in names[0]:
                for _ in range(6):
                    with self.span("aten::empty"):
                        pass
                for query in _CUDNN_QUERIES:
                    self.call(query)
            self.launch("kernel", _KERNEL.format(names[0]), math.prod(shapes[0]))

    def call(self, name: str) -> int:
        correlation, start = next(self._ids), self._work()
        args = {"External id": self._open[-1], "cbid": 211, "correlation": correlation}
        self.events.append(_complete("cuda_runtime", name, _PID, self.thread, start, self._work(), args))
        self.flow("ac2g", "s" if "Launch" in name or "Memcpy" in name else "f", correlation, start)
        return correlation

    def launch(self, category: str, name: str, elements: int, stream: int = _COMPUTE) -> None:
        correlation = self.call("cudaLaunchKernel" if category == "kernel" else "cudaMemcpyAsync")
        start = max(self.now + 5000, self.free_at[stream] + 1000)
        self.free_at[stream] = end = start + 2000 + elements // 100 + self._random.randrange(1000)
        args = {"External id": self._open[-1], "device": 0, "context": 1, "stream": stream, "correlation": correlation}
        if category == "kernel":
            args |= {"queued": 0, "registers per thread": 40, "shared memory": 400, "blocks per SM": 4.740741}
            args |= {"warps per SM": 75.851852, "grid": [elements // 512 + 1, 1, 1], "block": [128, 1, 1]}
            args |= {"est. achieved occupancy %": 75}
        else:
            args |= {"bytes": 4 * elements, "memory bandwidth (GB/s)": 4 * elements / (end - start)}
        if stream == _COMMUNICATION:  # it ends when the late rank's does, and so holds up the next
            start, end = max(start, self._reduced_at), end + self.wait_ns
            self._reduced_at = end
        self.events.append(_complete(category, name, 0, stream, start, end, args))
        self.flow("ac2g", "f", correlation, start, stream)

    def flow(self, name: str, phase: str, number: int, time: int, stream: int | None = None) -> None:
        pid, tid = (0, stream) if stream else (_PID, self.thread)
        binding = ', "bp": "e"' if phase == "f" else ""
        self.events.append(
            f'\n  {{\n    "ph": "{phase}", "id": {number}, "pid": {pid}, "tid": {tid}, "ts": {_microseconds(time)},'
            f'\n    "cat": "{name}", "name": "{name}"{binding}\n  }}'
        )

    def _work(self) -> int:
        self.now += self._random.randrange(500, 8000)
        return self.now


def _complete(category: str, name: str, pid: int, tid: int, start: int, end: int, args: dict) -> str:
    return (
        f'\n  {{\n    "ph": "X", "cat": "{category}", "name": "{name}", "pid": {pid}, "tid": {tid},'
        f'\n    "ts": {_microseconds(start)}, "dur": {_microseconds(end - start)},'
        f'\n    "args": {{\n      {json.dumps(args)[1:-1]}\n    }}\n  }}'
    )


def _microseconds(nanoseconds: int) -> str:
    return f"{nanoseconds // 1000}.{nanoseconds % 1000:03d}"


def _resnet50() -> Iterator[Layer]:
    channels = 64
    for blocks, width, side in ((3, 64, 56), (4, 128, 28), (6, 256, 14), (3, 512, 7)):
        for _ in range(blocks):
            for outputs, kernel in ((width, 1), (width, 3), (4 * width, 1)):
                yield "conv", [32, channels, side, side], [[outputs, channels, kernel, kernel]]
                channels = outputs
                yield "norm", [32, channels, side, side], [[channels], [channels]]
                yield "relu", [32, channels, side, side], []
            yield "add", [32, channels, side, side], []


def _forward(trace: _Trace, layers: list[Layer]) -> None:
    with trace.span("DistributedDataParallel.forward", category="user_annotation"):
        for sequence, (kind, shape, parameters) in enumerate(layers, 1):
            place = len(trace.events)
            links = {"Sequence number": sequence, "Fwd thread id": 0}
            trace.operator(_LAYERS[kind][0], shape, *parameters, links=links)
            trace.flow("fwdbwd", "s", sequence, round(json.loads(trace.events[place])["ts"] * 1000))


def _backward(trace: _Trace, layers: list[Layer]) -> None:
    trace.thread = _AUTOGRAD
    for sequence, (kind, shape, parameters) in reversed(list(enumerate(layers, 1))):
        _, node, operators = _LAYERS[kind]
        links = {"Sequence number": sequence, "Fwd thread id": 1}
        with trace.span(_EVALUATE + node, links=links), trace.span(node, shape, links=links):
            trace.flow("fwdbwd", "f", sequence, trace.now)
            trace.operator(operators, shape, shape, *parameters)
        for parameter in parameters:
            with trace.span(_EVALUATE + "torch::autograd::AccumulateGrad"):
                with trace.span("torch::autograd::AccumulateGrad", parameter), trace.span("aten::detach", parameter):
                    pass
                with trace.span("torch::distributed::reducer::mul_out"):
                    trace.operator(("mul",), parameter, [])
        if sequence % 32 == 1:
            with trace.span("nccl:all_reduce", [6_000_000], category="user_annotation"):
                trace.launch("kernel", "ncclKernel_AllReduce_RING_LL_Sum_float(ncclWorkElem)", 60**4, _COMMUNICATION)
    trace.now += trace.wait_ns
    trace.free_at = {stream: time + trace.wait_ns for stream, time in trace.free_at.items()}
    for parameter in (parameter for _, _, parameters in layers for parameter in parameters):
        with trace.span("torch.distributed.ddp.reducer::copy_bucket_to_grad"), trace.span("aten::copy_", parameter):
            trace.launch("gpu_memcpy", "Memcpy DtoD (Device -> Device)", math.prod(parameter))
    trace.thread = _MAIN


def _step(trace: _Trace, number: int, late_ns: int) -> None:
    layers, batch = list(_resnet50()), [32, 3, 224, 224]
    with trace.span(f"ProfilerStep#{number}", category="user_annotation"):
        with trace.span("enumerate(DataLoader)#_MultiProcessingDataLoaderIter.__next__", category="user_annotation"):
            trace.now += 2_000_000 + late_ns
        with trace.span("aten::to", batch), trace.span("aten::copy_", batch, batch):
            trace.launch("gpu_memcpy", "Memcpy HtoD (Pinned -> Device)", math.prod(batch))
        _forward(trace, layers)
        _backward(trace, layers)
        with trace.span("Optimizer.step#SGD.step", category="user_annotation"):
            for _, _, parameters in layers:
                for parameter in parameters:
                    trace.operator(("add_",), parameter, parameter)
        trace.now = max(trace.now, *trace.free_at.values())


def training_step(steps: int = 1, late_ns: int = 0, wait_ns: int = 0) -> str:
    """A late rank's loader takes `late_ns` longer, and the other ranks have as much `wait_ns`."""
    trace = _Trace(wait_ns)
    for number in range(1, steps + 1):
        _step(trace, number, late_ns)
    header = json.dumps(_HEADER, indent=2).removesuffix("\n}")
    return f'{header},\n  "traceEvents": [{",".join(trace.events)}\n  ]\n}}'
