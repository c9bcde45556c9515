"""In a server on a GPU, a recorded call has its own kernels, and not those of the calls beside it."""

import json

import stepscope
from reading import made_traces as made
from reading.made_traces import US
from stepscope.contract import layout
from stepscope.contract.layout import Call

BEGAN = 1_700_000_000 * 10**9


def served(folder):
    """Calls take 900 us, of which a kernel takes 100. Two threads swap places, and the other one launches 300."""
    times = [(BEGAN + 1000 * US * number, BEGAN + (1000 * number + 900) * US) for number in range(1, 13)]
    facts = {"pid": made.PID, "start_ns": BEGAN, "end_ns": times[-1][1], "serves": True, "torch_version": "2.13.0"}
    log = {"facts": [facts], "calls": [[Call.FORWARD, 1, *each, 0, 8] for each in times], "windows": []}
    log["concurrent_calls"] = [[start + 50 * US, end, 1, 8] for start, end in times]
    (process := folder / layout.PROCESSES / "host-1").mkdir(parents=True)
    for window, (number, own, other) in enumerate([(5, 11, 12), (6, 12, 11)]):
        at, link, (start, end) = 1000 * number, 10 * number, times[number - 1]
        events = [made.op("aten::mm", at + 100, 50, own), made.call(at + 110, 10, link, tid=own)]
        events += [made.kernel(at + 130, 100, link, "own"), made.call(at + 200, 10, link + 1, tid=other)]
        events += [made.kernel(at + 230, 300, link + 1, "other")]
        (process / layout.window_trace(window)).parent.mkdir(exist_ok=True)
        made.write(process / layout.window_trace(window), events, baseTimeNanoseconds=BEGAN)
        log["windows"].append({"window": window, "start_ns": start, "end_ns": end, "saved": True, "has_lines": False})
    (process / layout.LOG).write_text(json.dumps(log) + "\n")
    manifest = {"format": layout.FORMAT, "format_version": layout.FORMAT_VERSION, "command": ["python", "serve.py"]}
    (folder / layout.MANIFEST).write_text(json.dumps(manifest))
    return stepscope.load(folder)


def test_other_threads_kernels_are_in_no_call_but_keep_the_device_busy(tmp_path):
    profile = served(tmp_path)
    query = "SELECT name, count(step) FROM device_events GROUP BY name ORDER BY name"
    assert made.select(profile, query) == [("other", 0), ("own", 2)]
    summary = profile.summary()
    assert summary.device_phases["forward_ns"] == 100 * US
    assert [(row["name"], row["share"]) for row in summary.kernels] == [("own", 1)]
    assert [row["busy_ns"] for row in summary.devices_per_step] == [400 * US]
