"""What is particular to a GPU, on made-up records. `tests/gpu` has the same on a real one."""

import json
import pickle
import pickletools

import pytest
import torch
from torch.cuda import _memory_viz

import stepscope
from memory.made_snapshots import MIB, entry, free, segment, snapshot, write
from stepscope.capture.process.log import Log
from stepscope.capture.torch_internals import allocators
from stepscope.contract.layout import Category

START = 1_700_000_000_000_000_000
SEGMENTS = [segment(0, (3, []), (17, None)), segment(20, (20, None))]


def made_run(folder, log, **files):
    process = folder / "processes" / "host-1"
    process.mkdir(parents=True)
    (folder / "run.json").write_text('{"format": "stepscope-run", "format_version": 1}')
    facts = {"pid": 1, "start_ns": START, "end_ns": START + 10**9}
    (process / "watch.jsonl").write_text(json.dumps({"facts": [facts], **log}) + "\n")
    for name, content in files.items():
        if name.endswith(".pickle"):
            write(process / name, content)
        else:
            (process / name).write_text(json.dumps(content))
    return stepscope.load(folder)


def census(*storages):
    rows = [[START, -1, 0, address, size, category, -1, -1, None] for address, size, category in storages]
    return {"storages": rows, "modules": [], "sites": [], "is_whole": True}


def test_a_window_adds_up_to_the_allocators_own_total(tmp_path):
    def event(microseconds, address, size, total):
        args = {"Bytes": size, "Addr": address, "Total Allocated": total, "Total Reserved": 40 * MIB}
        where = {"Device Type": 1, "Device Id": 0}
        return {"ph": "i", "name": "[memory]", "pid": 1, "tid": 1, "ts": microseconds, "args": args | where}

    # Before the window: a weight of 1,000 bytes in a block of 1,024, its gradient likewise, and cuBLAS's 8 MiB.
    earlier = 2048 + 8 * MIB
    events = [
        event(2000, 4096, -1024, earlier - 1024),
        event(3000, 8192, 2 * MIB, earlier - 1024 + 2 * MIB),
        event(4000, 8192, -2 * MIB, earlier - 1024),
    ]
    window = {"window": 0, "start_ns": START + 10**6, "end_ns": START + 10**7, "shift_ns": START, "saved": True}
    profile = made_run(
        tmp_path,
        {"windows": [window | {"collectors": ["Memory"], "has_lines": False, "has_memory": True, "only_memory": True}]},
        **{
            "window-0.trace.json": {"traceEvents": events},
            "window-0.memory.json": census((1024, 1000, Category.PARAMETERS), (4096, 1000, Category.GRADIENTS)),
            "window-0.snapshot.pickle": snapshot(SEGMENTS),
        },
    )
    result = profile.memory()
    assert (result.device, result.peak_bytes, result.reserved_bytes) == (0, earlier - 1024 + 2 * MIB, 40 * MIB)
    assert {row["category"]: row["bytes"] for row in result.rows} == {
        "parameters": 1024,
        "temporary": 2 * MIB,
        "unknown": 8 * MIB,
    }
    assert result.timeline[0]["gradients_bytes"] == 1024
    assert result.fragmentation["stranded_bytes"] == 17 * MIB


def test_a_failure_is_read_from_cudas_message(tmp_path):
    message = "OutOfMemoryError: CUDA out of memory. Tried to allocate 1.50 GiB. GPU 0 has a total capacity of 79 GiB"
    failure = {"time_ns": START + 5, "count": 1, "is_fatal": True, "message": message}
    profile = made_run(
        tmp_path,
        {"out_of_memory": [failure | {"resident_bytes": 1, "site": ["/app/train.py", 7, "main"]}]},
        **{
            "out-of-memory.json": census((1024, 2 * MIB, Category.PARAMETERS)) | {"devices": [[0, 3 * MIB, 40 * MIB]]},
            "out-of-memory.snapshot.pickle": snapshot(SEGMENTS),
        },
    )
    assert " ".join(str(profile.memory()).split()).startswith(
        "Out of memory on GPU 0: a request for 1.50 GiB failed (/app/train.py:7 in main). "
        "Alive then: 3.00 MiB, parameters 67%, unknown 33%. The allocator then held 40.0 MiB. "
        "At the snapshot, 17.0 MiB (42% of what it held) was stranded between live blocks"
    )


def test_a_saved_snapshot_suits_torchs_viewer_and_holds_no_environment(tmp_path, monkeypatch):
    taken = snapshot([each | {"stream": 0} for each in SEGMENTS], [entry("alloc", 0, 3), *free(0, 3)])
    taken["allocator_settings"] = {"PYTORCH_CUDA_ALLOC_CONF": "max_split_size_mb:64", "max_split_size": 64}
    monkeypatch.setattr(torch.cuda.memory, "_snapshot", lambda: taken)
    allocators.save_snapshot(Log(str(tmp_path / "log")), "saved.pickle")
    saved = (tmp_path / "saved.pickle").read_bytes()
    assert next(pickletools.genops(saved))[1] == 4 and b"max_split_size_mb" not in saved
    assert "total_reserved: 40.0MiB" in _memory_viz.segsum(pickle.loads(saved))


@pytest.mark.parametrize("program_asks", ["never", "before", "meanwhile"])
def test_the_programs_own_history_is_left_on(monkeypatch, program_asks):
    settings = [None]
    monkeypatch.setattr(torch._C, "_cuda_isHistoryEnabled", lambda: settings[-1] is not None, raising=False)
    monkeypatch.setattr(torch._C, "_cuda_record_memory_history", lambda on, *_: settings.append(on), raising=False)
    if program_asks == "before":
        torch.cuda.memory._record_memory_history("state")
    history = allocators.AllocatorHistory(Log("unused"))
    if program_asks == "meanwhile":
        torch.cuda.memory._record_memory_history("state")
    history.stop()
    assert (
        settings[1:] == {"never": ["all", None], "before": ["state"], "meanwhile": ["all", None, "state"]}[program_asks]
    )
