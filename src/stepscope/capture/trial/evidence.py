"""Samples what a trial computes: its losses, its models' outputs and its weights.

Samples stay on their device until the trial ends, so that taking them never waits for a GPU.
"""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import chain
from typing import Any

import torch

from stepscope.capture.trial.models import tensors_in, weights_of
from stepscope.contract.trials import OutputSample

_SAMPLE = 256
_BLOCK = 1 << 20
_STRIDE = 2_654_435_761  # This prime spreads the sample over rows and columns alike.
_EARLY_UPDATE = 4  # Rounding has not yet been amplified much by then.
_MOST_CALLS_IN_A_STEP = 8
_MOST_OUTPUTS = 2_000
_MOST_LOSSES = 20_000
_IMPLEMENTATIONS = {"params", "fused", "foreach", "capturable", "differentiable"}


Span = tuple[torch.Tensor, int, int]


class _Tape:
    """Keeps samples in a few large blocks.

    Small lasting allocations would pin the top of malloc's heap, and spare the program its usual page faults.
    """

    def __init__(self) -> None:
        self._blocks: dict[torch.device, tuple[torch.Tensor, int]] = {}

    def add(self, values: torch.Tensor) -> Span:
        block, start = self._blocks.get(values.device, (None, _BLOCK))
        if block is None or start + values.numel() > _BLOCK:
            with torch.inference_mode(False):
                block, start = torch.empty(_BLOCK, dtype=torch.float64, device=values.device), 0
        end = start + values.numel()
        block[start:end] = values
        self._blocks[values.device] = block, end
        return block, start, end


def _read(span: Span | None) -> list[float]:
    return span[0][span[1] : span[2]].tolist() if span else []


class Sampled:
    def __init__(self, nudge: float) -> None:
        self._nudge, self._keep = nudge, _Tape().add
        self.hyperparameters: dict[str, dict[str, float]] = {}
        self.variables: dict[str, list[float]] = {}
        self._updates = 0
        self._losses: dict[int, list[Span]] = defaultdict(list)
        self._outputs: dict[str, tuple[list[int], Span, Span, Span | None]] = {}
        self._weights: dict[str, dict[str, Span]] = defaultdict(dict)
        self._names: dict[int, str] = {}
        self._shapes: Counter[str] = Counter()

    def meet(self, models: Iterable[torch.nn.Module], optimizers: Sequence[Any]) -> None:
        """Take the first sample of weights that are new. Their names go by shape, which outlasts a renaming."""
        for kind, tensor in _tensors_of(models, optimizers):
            if id(tensor) not in self._names and (data := readable(tensor)) is not None and data.is_floating_point():
                shape = f"{kind} {list(tensor.shape)}"
                self._names[id(tensor)] = name = f"{shape} {self._shapes[shape]}"
                self._shapes[shape] += 1
                if self._nudge and kind == "weight":
                    _add_noise(data, self._nudge, seed=len(self._names))
                self._weights["first"][name] = self._keep(sample_of(data))

    def add_loss(self, roots: Iterable[object]) -> None:
        if self._updates < _MOST_LOSSES:
            plain = (readable(each) for each in roots)
            self._losses[self._updates] += [self._keep(each.real.mean()) for each in plain if each is not None]

    def add_output(self, step: int, call: int, result: object) -> None:
        if call >= _MOST_CALLS_IN_A_STEP or len(self._outputs) >= _MOST_OUTPUTS:
            return
        for place, tensor in enumerate(tensors_in(result)):
            if (data := readable(tensor)) is not None:
                data = torch.view_as_real(data) if data.is_complex() else data
                data = data if data.is_floating_point() else data.double()
                last = self._keep(sample_of(data[:, -1])) if data.dim() == 3 else None
                norm = self._keep(torch.linalg.vector_norm(data))
                self._outputs[f"{step} {call} {place}"] = list(data.shape), norm, self._keep(sample_of(data)), last

    def add_variables(self, step: int, variables: Iterable[tuple[str, Any]]) -> None:
        """Sample arrays, and the last item of a list of results. This waits for the device, so it is for warm-up."""
        for name, value in variables:
            if type(value) is list and value:
                value = value[-_SAMPLE:] if type(value[-1]) is int else value[-1]
            is_numbers = type(value) is list and all(type(each) in (int, float) for each in value[:_SAMPLE])
            with contextlib.suppress(TypeError, ValueError, RuntimeError):  # It may be an array of objects.
                if type(value).__name__ == "ndarray":
                    value = torch.from_numpy(value.flat[:_SAMPLE].copy())
                data = readable(torch.tensor(value[:_SAMPLE]) if is_numbers else value)
                if data is not None:
                    self.variables[f"{step} {name} {list(data.shape)}"] = sample_of(data).double().tolist()

    def count_update(self) -> bool:
        """Say whether the early sample of the weights is due."""
        self._updates += 1
        return self._updates == _EARLY_UPDATE

    def add_weights(self, moment: str, models: Iterable[torch.nn.Module], optimizers: Sequence[Any]) -> None:
        for group in (group for optimizer in optimizers for group in optimizer.param_groups):
            names = filter(None, (self._names.get(id(weight)) for weight in group["params"]))
            self.hyperparameters |= dict.fromkeys((f"{moment} {name}" for name in names), _numbers_of(group))
        for _, tensor in _tensors_of(models, optimizers):
            if (name := self._names.get(id(tensor))) and (data := readable(tensor)) is not None:
                self._weights[moment][name] = self._keep(sample_of(data))

    def losses(self) -> list[float]:
        return [
            sum(_read(span)[0] for span in each)
            for update, each in self._losses.items()
            if each and update < self._updates
        ]

    def outputs(self) -> dict[str, OutputSample]:
        return {
            key: OutputSample(shape, _read(norm)[0], _read(values), _read(last))
            for key, (shape, norm, values, last) in self._outputs.items()
        }

    def weights(self) -> dict[str, dict[str, list[float]]]:
        return {moment: {name: _read(each) for name, each in of.items()} for moment, of in self._weights.items()}


def _numbers_of(group: dict[str, Any]) -> dict[str, float]:
    """Return an optimizer's settings, but for those that only choose how it computes."""
    numbers = {}
    for key in group.keys() - _IMPLEMENTATIONS:
        for place, value in enumerate(group[key] if isinstance(group[key], tuple) else [group[key]]):
            if isinstance(value, int | float) or (isinstance(value, torch.Tensor) and value.numel() == 1):
                numbers[f"{key}[{place}]" if isinstance(group[key], tuple) else key] = float(value)
    return numbers


def _tensors_of(models: Iterable[torch.nn.Module], optimizers: Iterable[Any]) -> Iterator[tuple[str, torch.Tensor]]:
    for model in models:
        yield from (("weight", each) for each in model.parameters())
        yield from (("buffer", each) for each in model.buffers())
    yield from (("weight", each) for each in chain.from_iterable(map(weights_of, optimizers)))


def readable(tensor: Any) -> torch.Tensor | None:
    """Return a tensor's own plain data, or None if it has none that can be read without disturbing the program."""
    if not isinstance(tensor, torch.Tensor) or (tensor.is_cuda and torch.cuda.is_current_stream_capturing()):
        return None
    with contextlib.suppress(RuntimeError, ValueError):  # Lazy weights and tensors inside vmap have no storage.
        data: Any = tensor.detach()
        data = data.to_local() if hasattr(data, "to_local") else data
        is_plain = type(data) is torch.Tensor and data.layout is torch.strided and not (data.is_nested or data.is_meta)
        if is_plain and not data.is_quantized and data.numel() and data.untyped_storage().size():
            return data if data.element_size() > 1 or not data.is_floating_point() else None
    return None


def sample_of(data: torch.Tensor) -> torch.Tensor:
    """`take` counts in the logical order, so the sample does not depend on the layout."""
    return data.take(_places(data.numel(), data.device))


@cache
def _places(elements: int, device: torch.device) -> torch.Tensor:
    return torch.arange(min(elements, _SAMPLE), device=device) * _STRIDE % elements


def _add_noise(data: torch.Tensor, size: float, seed: int) -> None:
    """Scale the rows and the columns. Noise as large as the tensor would change how malloc serves the program later."""
    generator = torch.Generator(data.device).manual_seed(seed)
    with torch.inference_mode(data.is_inference()):
        values = data.data if data.dim() else data.data[None]  # `.data` keeps autograd from noticing.
        for dimension in range(min(values.dim(), 2)):
            shape = [values.shape[dimension], *[1] * (values.dim() - dimension - 1)]
            noise = torch.randn(shape, generator=generator, device=data.device, dtype=data.dtype)
            values.addcmul_(values, noise, value=size)
