"""Copies a few of a tensor's values, without waiting for its device and without changing it."""

import contextlib
import ctypes
import sys
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch as _torch

from stepscope.capture.process.own_memory import sample_bytes
from stepscope.capture.torch_internals import cuda, graph_captures, program, tensors

torch: Any = _torch  # much of what follows has no type stubs

_ON_A_DEVICE = 128  # elements in a sample
_ALL_BUT_THE_SIGN, _LEAST_NORMAL = 0x7FFF_FFFF, 0x0080_0000  # as the bits of a float32
_IGNORED_LABEL = -100  # the default of torch's losses


class Sample(NamedTuple):
    """Some values from the stretch of memory that a tensor spans."""

    address: int  # of the tensor's storage
    stretch: tuple[int, int]  # the first element, and how many
    values: Any  # the bytes, or None if they could not be read; on a device, a copy there
    dtype: Any


class Reading(NamedTuple):
    """All that is kept of a sample until the window closes."""

    digest: int
    is_varied: bool
    ignored: float  # the share of the values that a loss would ignore as labels
    denormal: float = 0  # the share of them that is too near to zero for the usual form


def may_look() -> bool:
    """Say whether running an operator now would leave no trace in a graph that is being recorded."""
    is_transformed = torch._C._are_functorch_transforms_active()
    is_recorded = program.is_jit_tracing() or program.is_compiling() or graph_captures.is_any_under_way()
    return not (is_transformed or is_recorded or program.is_in_backward())


def is_plain(tensor: Any) -> bool:
    """Say whether an object is a dense tensor with memory of its own. Call this and the others under `unobserved`."""
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.layout is not torch.strided:
        return False
    is_odd = tensor.is_nested or tensor.is_quantized or torch._C._functorch.is_functorch_wrapped_tensor(tensor)
    has_values = not is_odd and (tensor.is_cpu or tensor.is_cuda) and tensor.numel()
    return bool(has_values) and any(_holds(tensor, each) for each in tensors.storages_of(tensor))


def dense_part(value: Any) -> Any:
    """Return the values of a sparse tensor or of one of SciPy's sparse matrices, and any other object as it is."""
    if str(type(value).__module__).startswith("scipy.sparse."):
        return getattr(value, "__dict__", {}).get("data", value)
    if type(value) is not torch.Tensor or not (value.is_sparse or value.layout is torch.sparse_csr):
        return value
    return value._values() if value.is_sparse else value.values()


def identity(tensor: Any) -> tuple[int, ...]:
    """Tell a tensor from others and from its earlier states.

    The profiler's weak reference keeps a tensor's address from being used again, but only if an operator of the window
    took it. A gradient from the step before is freed without that, so the address of the data counts too.
    """
    version = 0 if tensor.is_inference() else tensors.version_of(tensor)
    return tensor._cdata, torch._C._data_address(tensor), tensor.numel(), version


def sample(tensor: Any) -> Sample:
    address, first, extent = torch._C._data_address(tensor), tensor.storage_offset(), _extent(tensor)
    if tensor.is_cpu:
        width = tensor.element_size()
        return Sample(address, (first, extent), sample_bytes(address + first * width, extent * width), tensor.dtype)
    stride = -(-extent // _ON_A_DEVICE) | 1  # An even stride would keep to the same few columns.
    copy = tensor.as_strided((-(-extent // stride),), (stride,)).clone(memory_format=torch.contiguous_format)
    return Sample(address, (first, extent), copy, tensor.dtype)


def read(values: Any, dtype: Any) -> Reading:
    """Reduce a sample's values. For a copy on a device, that is possible only while `can_read_devices`."""
    if type(values) is not bytes:
        copy = values.cpu()
        values = ctypes.string_at(copy.data_ptr(), copy.nbytes)
    width, ignored, denormal = dtype.itemsize, 0, 0
    if dtype is torch.int64:
        ignored = values.count(_IGNORED_LABEL.to_bytes(width, sys.byteorder, signed=True))
    if dtype is torch.float32:
        bits = torch.frombuffer(bytearray(values), dtype=torch.int32).bitwise_and(_ALL_BUT_THE_SIGN)
        denormal = int(bits.lt(_LEAST_NORMAL).count_nonzero()) - int(bits.eq(0).count_nonzero())
    count = len(values) // width
    return Reading(hash(values), values[width:] != values[:-width], ignored / count, denormal / count)


def read_array(array: Any) -> Reading | None:
    """Do the same for one of NumPy's arrays, or return None for any other object."""
    if type(array) is not getattr(sys.modules.get("numpy"), "ndarray", None) or array.dtype.hasobject:
        return None
    reaches, width = (
        [(size - 1) * stride for size, stride in zip(array.shape, array.strides, strict=True)],
        array.itemsize,
    )
    first = array.__array_interface__["data"][0] + sum(min(each, 0) for each in reaches)
    if not (data := array.nbytes and sample_bytes(first, sum(map(abs, reaches)) + width)):
        return None
    return Reading(hash((array.shape, data)), data[width:] != data[:-width], 0)


def addresses_of(found: Iterable[Any]) -> list[int]:
    return [location.address for tensor in found for location in tensors.storages_of(tensor)]


def filled_positions(tensor: Any) -> Iterator[tuple[int, Any]]:
    """For each later axis of a batch of numbers, yield it and a table of where each item has any that is not zero."""
    for axis in range(1, tensor.ndim):
        others = [each for each in range(1, tensor.ndim) if each != axis]
        yield axis, tensor.any(others) if others else tensor.bool()


def can_read_devices() -> bool:
    """A copy to the host would otherwise wait for the device, or trip the program's own check for waits."""
    return cuda.is_in_use() and cuda.comes_to_rest(may_wait=False) and not torch.cuda.get_sync_debug_mode()


def free_on_devices() -> int | None:
    """Return the bytes that torch could still hand out on the fullest GPU that the program uses."""
    free = []
    with contextlib.suppress(RuntimeError):
        for device in cuda.devices_in_use():
            allocated, reserved = cuda.device_memory(device) or (0, 0)
            free += [int(torch.cuda.mem_get_info(device)[0]) + reserved - allocated] if reserved else []
    return min(free, default=None)


def _extent(tensor: Any) -> int:
    return 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def _holds(tensor: Any, location: tensors.StorageLocation) -> bool:
    """Sharding and offloading shrink the storage under a tensor."""
    return bool((tensor.storage_offset() + _extent(tensor)) * tensor.element_size() <= location.storage.nbytes())
