"""Values of the right type, at the ends of their range, in every event at once. Random damage seldom gets there."""

import json

import pytest

from bad_input import made_run, samples
from bad_input.commands import ask_everything
from stepscope.contract import layout

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

LARGEST, EPOCH_US, NINES = 2**63 - 1, 1_700_000_000_000_000, "9" * 5000
OF_TRACES = {
    "no lengths": {
        "dur": 0,
        "bytes": 0,
        "Bytes": 0,
        "In msg nelems": 0,
        "Group size": 0,
        "totalGlobalMem": 0,
        "numSms": 0,
    },
    "one instant": {"ts": 0, "dur": 0, "world_size": 0, "correlation": 0, "Sequence number": 0},
    "as long as the epoch": {"dur": EPOCH_US},
    "the last times": {"ts": 39 * 10**14, "dur": 39 * 10**14, "baseTimeNanoseconds": 2**62 - 1},
    "largest sizes": dict.fromkeys(("bytes", "Bytes", "Total Allocated", "Total Reserved", "Addr"), LARGEST),
    "smallest sizes": dict.fromkeys(
        ("bytes", "Bytes", "Total Allocated", "Fwd thread id", "correlation"), -LARGEST - 1
    ),
    "largest job": dict.fromkeys(("In msg nelems", "Group size", "world_size", "pg_size", "numSms"), 10**18 - 1),
    "largest ids": dict.fromkeys(("device", "stream", "id", "rank", "pid", "Device Id", "Sequence number"), 10**18 - 1),
    "largest shapes": {"Input Dims": [[LARGEST, LARGEST]] * 3, "grid": [LARGEST] * 3, "block": [1e300, None, "x"]},
    "endless numbers": dict.fromkeys(("baseTimeNanoseconds", "rank", "Process Group Ranks", "dtype"), NINES),
    "half a character": {"Input type": ["\udcff"], "Call stack": "\udcff", "kernel": "\udcff", "dtype": "\udcff"},
}
# For each list of the log, the places in its rows, or its keys.
OF_RUNS = {
    "no lengths": {"calls": {2: made_run.at(0), 3: made_run.at(0), 5: 0}, "facts": {"threads": 0, "cores": 0}},
    "from the epoch": {"calls": {2: 0}, "samples": {0: 0}, "collections": {0: 0}, "windows": {"start_ns": 0}},
    "to the last time": {"calls": {3: 2**62 - 1}, "samples": {1: 2**62 - 1}, "compilations": {1: 2**62 - 1}},
    "clocks stand still": {"device_clock": {1: 0}, "cpu_time": {0: 0}, "tokens": {3: 0}, "facts": {"end_ns": 1}},
    "largest amounts": {"calls": {5: 2**62 - 1}, "resident": {1: 2**56 - 1}, "facts": {"world_size": 2**31 - 1}},
}


def with_values(data, values):
    if isinstance(data, dict):
        return {key: values[key] if key in values else with_values(each, values) for key, each in data.items()}
    return [with_values(each, values) for each in data] if isinstance(data, list) else data


@pytest.mark.slow
@pytest.mark.parametrize("case", OF_TRACES)
def test_in_the_traces_of_two_ranks(case, tmp_path):
    folder = samples.sample("ranks", tmp_path)
    for file in folder.iterdir():
        trace = json.loads(file.read_text())
        trace["traceEvents"][0]["args"] |= {"Call stack": "train.py(1): f", "kernel": "gemm"}
        file.write_text(json.dumps(with_values(trace, OF_TRACES[case])))
    answers = ask_everything(folder, tmp_path)
    assert "could not be read" not in str(answers)


@pytest.mark.slow
@pytest.mark.parametrize("case", OF_RUNS)
def test_in_the_log_of_a_run(case, tmp_path):
    run = samples.sample("run", tmp_path)
    log = run / layout.PROCESSES / made_run.PROCESS / layout.LOG
    lines = list(map(json.loads, log.read_text().splitlines()))
    for name, values in OF_RUNS[case].items():
        for row in (row for line in lines for row in line.get(name, ())):
            for place, value in values.items():
                row[place] = value
    log.write_text("".join(json.dumps(line) + "\n" for line in lines))
    assert "could not be read" not in str(ask_everything(run, tmp_path))
