"""Checks a newly built callback against known work. It runs in a process of its own, which may crash or hang."""

import threading
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor

from stepscope.capture.flight.native import NativeCallback
from stepscope.capture.process.log import now
from stepscope.capture.torch_internals.extension import multiply_and_go_back
from stepscope.contract.layout import RING_ENTRY, RingKind

_Entry = namedtuple("_Entry", "time range sequence thread name forward_thread kind")
_LABEL = "a label too long to be kept inside a std::string"


def prove(library: str) -> None:
    native = NativeCallback(library, 1 << 20)
    native.start()
    start = now()
    with ThreadPoolExecutor(1) as other:
        works = [_work(), other.submit(_work).result()]
    native.stop()
    header, raw = native.copy(start)
    entries = [_Entry(*each) for each in RING_ENTRY.iter_unpack(raw)]
    (first_ticks, _), (last_ticks, last_time) = header["clock"][0], header["clock"][-1]
    _expect("times", start < last_time <= now() and all(first_ticks < each.time < last_ticks for each in entries))
    for thread, sequence in works:
        begun = _by_path([each for each in entries if each.thread == thread], header["names"])
        label, product = begun.get((_LABEL,)), begun.get((_LABEL, "aten::mm"))
        node = begun.get(("autograd::engine::evaluate_function: MmBackward0", "MmBackward0"))
        _expect("a label", label and label.kind == RingKind.LABEL)
        _expect("an operator", product and (product.kind, product.sequence) == (RingKind.OPERATOR, sequence + 1))
        _expect("an autograd node", node and node.sequence == sequence + 1 and node.forward_thread > 0)


def _work() -> tuple[int, int]:
    return threading.get_native_id(), multiply_and_go_back(_LABEL)


def _by_path(entries: list[_Entry], names: list[str]) -> dict[tuple[str, ...], _Entry]:
    begun = {}
    still_open: list[_Entry] = []
    for entry in entries:
        if entry.kind == RingKind.END:
            _expect("an end", still_open and still_open.pop().range == entry.range)
        else:
            still_open.append(entry)
            begun[tuple(names[each.name] for each in still_open)] = entry
    _expect("every end", not still_open)
    return begun


def _expect(what: str, is_right: object) -> None:
    if not is_right:
        raise SystemExit(f"the flight recorder did not record {what} as it should")
