"""Reads a dump of torch's record of collectives, which NCCL's watchdog writes for each rank when one times out."""

import re
from pathlib import Path

import msgspec

from stepscope.contract.errors import StepscopeError
from stepscope.ingest.files import Content, Progress, head_of, unpacked_name
from stepscope.ingest.formats.memory_snapshot import is_pickle, load_plain_data
from stepscope.ingest.recording import Process, Recording
from stepscope.launch.hangs.collectives import Dump

_HEAD_BYTES = 1 << 10
_KEYS = re.compile(rb"pg_config|pg_status|nccl_version|comm_lib_version|collective_seq_id")
_STARTS_AS_JSON = re.compile(rb'\s*\{\s*"(comm_lib_version|entries|nccl_\w+|pg_\w+|version)"')


def is_collective_dump(path: Path) -> bool:
    head = head_of(path, _HEAD_BYTES).removeprefix(b"\xef\xbb\xbf")
    return bool(_KEYS.search(head) and (_STARTS_AS_JSON.match(head) or is_pickle(path)))


def read_collective_dump(path: Path, progress: Progress | None) -> Recording:
    try:
        if is_pickle(path):
            dump = msgspec.convert(load_plain_data(path, progress)[0], Dump)
        else:
            with Content(path, progress) as content:
                dump = msgspec.json.decode(bytes(content.read_all()).decode("utf-8-sig"), type=Dump)
    except (ValueError, RecursionError) as error:
        raise StepscopeError(f"{path}: the record of collectives is cut short or damaged ({error})") from None
    if not (calls := dump.collectives()):
        raise StepscopeError(f"{path}: the record holds no collectives; set TORCH_FR_BUFFER_SIZE=2000 to keep them")
    # The dump does not say whose it is, but torch ends its name with the rank.
    number = re.search(r"(?<!\d)(\d{1,6})(\.\w+)?$", unpacked_name(path.name))
    times = [each.time_ns for each in calls]
    rank = int(number[1]) if number else None
    process = Process(path.name, rank, dump.world_size, start_ns=min(times), end_ns=max(times), tool="collectives")
    return Recording(process, collective_calls=[msgspec.structs.astuple(each) for each in calls])
