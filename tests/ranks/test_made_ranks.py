"""`ranks` and its findings on hand-made traces, where every figure is known."""

import pytest

import stepscope
from ranks import made_ranks as made
from ranks.made_ranks import COMPUTE, column
from reading import made_traces
from reading.made_traces import US, op
from reading.terminal import command
from support import warning_counts

pytestmark = pytest.mark.slow


def findings_of(source):
    return {finding["kind"]: finding for finding in stepscope.load(source).summary().findings}


@pytest.mark.parametrize("clock", [0, 500, -500, 900_000])
def test_ten_milliseconds_of_nccl_hold_thirty_microseconds_of_transfer(tmp_path, clock):
    compared = stepscope.load(made.job(tmp_path, [COMPUTE, COMPUTE + 10_000], [0, clock])).ranks()
    assert column(compared, "clock_offset_ns") == [0, clock * US]
    assert column(compared, "wait_ns") == [10_000 * US, 0]
    assert column(compared, "transfer_ns") == [30 * US, 30 * US]
    assert column(compared, "exposed_ns") == [10_030 * US, 30 * US]
    assert column(compared, "step_ns") == [made.STEP * US] * 2
    assert (compared.straggler, compared.warnings) == (1, [])


def test_a_clock_that_is_ahead_makes_no_rank_late(tmp_path):
    compared = stepscope.load(made.job(tmp_path, [COMPUTE] * 3, [0, 9_000, 0])).ranks()
    assert compared.straggler is None
    assert column(compared, "wait_ns") == [0, 0, 0]
    assert not findings_of(tmp_path).keys() & {"straggler", "communication"}


def test_the_straggler_is_followed_to_its_line_and_priced_up_to_the_next_slowest(tmp_path):
    made.job(tmp_path, [COMPUTE, COMPUTE + 1_000, COMPUTE + 10_000, COMPUTE, COMPUTE])
    late = stepscope.load(tmp_path).ranks().late
    assert (late["ranks"], late["phase"], late["on_device"]) == ([2], "forward", True)
    assert (late["late_ns"], late["line_ns"]) == (10_000 * US, 10_000 * US)
    finding = findings_of(tmp_path)["straggler"]
    assert (finding["file"], finding["line"], finding["saving_ns"]) == ("model.py", 20, 9_000 * US)


def test_lateness_on_the_host_is_not_priced_again_by_other_findings(tmp_path):
    def savings(late):
        for rank in range(2):
            events = []
            for step in range(3):
                at, start = step * (6_000 + late), step * (6_000 + late) + late * rank
                events += [made_traces.annotation(f"ProfilerStep#{step}", at, 6_000 + late)]
                events += [made_traces.annotation("enumerate(DataLoader)#Iter.__next__", at, 10 + late * rank)]
                for each in range(100):
                    moment, link = start + 20 + 55 * each, 1_000 * step + each + 1
                    events += [op("aten::add", moment, 50), made_traces.call(moment + 5, 10, link)]
                    events += [made_traces.kernel(moment + 20, 30, link)]
                events += [made_traces.call(start + 5_600, 10, link + 1)]
                events += [made.collective(start + 5_620, at + late + 5_700, link + 1)]
            made.save(tmp_path / str(late), rank, events)
        return {kind: finding["saving_ns"] for kind, finding in findings_of(tmp_path / str(late)).items()}

    assert savings(4_000) == pytest.approx(savings(0) | {"straggler": 4_000 * US}, rel=0.1)


def test_ranks_that_take_turns_at_being_slow_have_no_straggler(tmp_path):
    for rank in range(4):
        steps = (made.step(at, COMPUTE + 10_000 * (at % 4 == rank), COMPUTE + 10_000, size=4) for at in range(12))
        made.save(tmp_path, rank, [event for events in steps for event in events], 4)
    compared = stepscope.load(tmp_path).ranks()
    assert compared.straggler is None
    assert column(compared, "wait_ns") == [7_500 * US] * 4
    assert column(compared, "last_share") == [0.25] * 4


@pytest.mark.parametrize(
    ("name", "bus_bandwidth"),
    [
        ("allreduce", 150e9),
        *((name, 75e9) for name in ("_allgather_base", "_reduce_scatter_base", "all_to_allv", "gather", "scatter")),
        *((name, 100e9) for name in ("broadcast", "reduce", "send")),
        ("barrier", None),
    ],
)
def test_bus_bandwidth_of_3_mb_in_30_us_among_four_ranks(tmp_path, name, bus_bandwidth):
    (row,) = stepscope.load(made.job(tmp_path, [COMPUTE] * 4, name=name)).ranks().collectives
    assert (row["bandwidth"], row["bus_bandwidth"]) == (100e9, bus_bandwidth)


@pytest.mark.parametrize(
    ("label", "tensors", "size"),
    [
        *((label, 1, 1600) for label in ("nccl:all_gather", "nccl:gather", "nccl:scatter", "gloo:gather")),
        ("gloo:scatter", 4, 1600),
        ("nccl:_reduce_scatter_base", 1, 400),
    ],
)
def test_a_size_from_a_label_is_that_of_all_four_ranks_shares(tmp_path, label, tensors, size):
    events = [op(label, 0, 50, **{"Input Dims": [[100]] * tensors, "Input type": ["float"] * tensors})]
    if label.startswith("nccl"):
        events += [made_traces.call(10, 10, 1), made_traces.kernel(30, 5, 1, "ncclDevKernel_SendRecv")]
    profile = made_traces.load(tmp_path, events, distributedInfo={"rank": 0, "world_size": 4})
    assert made_traces.select(profile, "SELECT bytes FROM collectives") == [(size,)]


@pytest.mark.parametrize(("name", "factor"), [("allreduce", 1.5), ("_reduce_scatter_base", 0.75), ("broadcast", 1)])
def test_bandwidth_leaves_out_the_wait(tmp_path, name, factor):
    (row,) = stepscope.load(made.job(tmp_path, [COMPUTE] * 3 + [COMPUTE + 5_000], name=name)).ranks().collectives
    assert (row["bytes"], row["calls"], row["includes_waiting"]) == (3_000_000, 1, False)
    if name != "broadcast":  # whose ends say nothing of the clocks
        assert row["wait_ns"] == 3_750 * US
    assert (row["bandwidth"], row["bus_bandwidth"]) == (100e9, factor * 100e9)


def uneven_job(folder, size, steps, is_slow, group_size=None):
    members = group_size or size
    for rank in range(size):
        group, events = range(rank - rank % members, rank - rank % members + members), []
        for at in range(steps):
            own, last = (COMPUTE + 14_000 * any(is_slow(each, at) for each in ranks) for ranks in ([rank], group))
            events += made.step(at, own, last, group=str(group.start), size=members)
        made.save(folder, rank, events, size)
    return stepscope.load(folder).ranks()


@pytest.mark.parametrize(
    ("slow_steps", "straggler"), [({4, 9, 14}, 0), ({1, 2, 6, 7, 11, 15}, 0), ({1, 2, 11}, None)], ids=str
)
def test_a_rank_that_is_late_now_and_then_is_named_unless_it_may_be_chance(tmp_path, slow_steps, straggler):
    compared = uneven_job(tmp_path, 2, 16, lambda rank, step: rank == 0 and step in slow_steps)
    assert compared.straggler == straggler
    assert compared.rows[0]["late_ns"] == 14_000 * US * len(slow_steps) / 16
    assert ("rank 0 works" in str(compared)) == (straggler is None)


def test_a_rank_is_late_for_its_own_group_though_the_others_never_wait(tmp_path):
    compared = uneven_job(tmp_path, 4, 4, lambda rank, _: rank == 3, group_size=2)
    assert (compared.late["ranks"], compared.late["late_ns"]) == ([3], 14_000 * US)


def test_where_most_ranks_are_slow_the_difference_is_stated(tmp_path):
    compared = uneven_job(tmp_path, 4, 4, lambda rank, _: rank > 0)
    assert (compared.straggler, compared.uneven) == (None, {"slowest": 1, "fastest": 0, "difference_ns": 14_000 * US})


def gloo_job(folder, delays, group_size):
    """Each rank does nothing for its delay, runs a pass, and waits for its group after backward's last operator."""
    size = len(delays)
    for rank, delay in enumerate(delays):
        first, events = rank - rank % group_size, []
        end = 4_000 + max(delays[first : first + group_size]) + 1_500 * first
        for at in range(0, 120_000, 30_000):
            node = "autograd::engine::evaluate_function: MmBackward0"
            events += [made_traces.annotation(f"ProfilerStep#{at // 30_000}", at, 30_000)]
            events += [op("aten::mm", at + delay, 1_000), op(node, at + delay + 1_000, 2_000)]
            events += [op("c10d::allreduce_", at + delay + 2_900, 50)]
            events += [
                made_traces.host("user_annotation", "gloo:all_reduce", at + delay + 2_990, end - delay - 2_990, 9)
            ]
            events += [made_traces.annotation("Optimizer.step#SGD.step", at + end + 10, 900)]
            events += [op("aten::add_", at + end + 20, 800)]
        info = {"rank": rank, "world_size": size, "pg_config": [{"pg_size": size}, {"pg_size": group_size}]}
        made_traces.write(folder / f"{rank}.json", events, distributedInfo=info)
    return stepscope.load(folder).ranks()


def test_a_peers_wait_after_backward_is_not_taken_for_a_faster_backward(tmp_path):
    assert gloo_job(tmp_path, [0, 15_000], 2).late["phase"] == "other"


@pytest.mark.parametrize("clock", [0, 50_000])
def test_ends_that_are_noted_late_are_not_taken_for_a_clock_that_differs(tmp_path, clock):
    noted_late = [(0, 0), (8_000, 0), (0, 700), (0, 1_100), (1_400, 0), (1_200, 0)]
    for rank in range(2):
        events = []
        for number, late in enumerate(noted_late):
            at = 30_000 * number
            events += [made_traces.annotation(f"ProfilerStep#{number}", at, 30_000), op("c10d::allreduce_", at + 9, 50)]
            events += [made_traces.host("user_annotation", "gloo:all_reduce", at + 100, 400 + late[rank], 9)]
        made.save(tmp_path, rank, events, clock=rank * clock)
    compared = stepscope.load(tmp_path).ranks()
    assert column(compared, "clock_offset_ns") == [0, clock and pytest.approx(clock * US, abs=1_400 * US)]
    assert clock or "collectives_unmatched" not in warning_counts(compared)


def test_gloos_subgroups_are_told_by_their_ends(tmp_path):
    compared = gloo_job(tmp_path, [0, 0, 0, 15_000], 2)
    assert (compared.straggler, column(compared, "wait_ns")) == (3, [0, 0, 15_000 * US, 0])
    assert list(warning_counts(compared)) == ["groups_unknown"]


def test_only_exposed_transfer_is_a_finding(tmp_path):
    exposed = made.job(tmp_path / "exposed", [COMPUTE] * 2, transfer=10_000, hidden=2_000)
    compared = stepscope.load(exposed).ranks()
    assert (column(compared, "exposed_ns"), column(compared, "overlapped_ns")) == ([8_000 * US] * 2, [2_000 * US] * 2)
    assert findings_of(exposed)["communication"]["saving_ns"] == 4_000 * US
    assert "communication" not in findings_of(made.job(tmp_path / "hidden", [COMPUTE] * 2, transfer=9000, hidden=8500))
    assert "communication" not in findings_of(made.late_job(tmp_path / "waiting", 2, 1))


def test_a_gpu_that_waits_for_its_host_during_a_collective_is_not_blocked_by_it(tmp_path):
    events = [made.collective(1_000, 9_000, 1), made_traces.kernel(3_000, 100), made_traces.kernel(7_000, 100)]
    rows = made_traces.select(made_traces.load(tmp_path, events), "SELECT exposed_ns, blocking_ns FROM collectives")
    assert rows == [(7_800 * US, 1_900 * US)]


def test_clocks_are_aligned_across_groups_that_share_only_one_rank(tmp_path):
    for rank, (groups, clock) in enumerate([("a", 0), ("ab", 300), ("b", -4_000)]):
        events = [made_traces.annotation("ProfilerStep#0", 0, 20_000)]
        for group in groups:
            at, link = (1_000, 1) if group == "a" else (9_000, 2)
            events += [
                made_traces.call(at - 500, 10, link),
                made.collective(at + 100 * rank, at + 900, link, group=group),
            ]
        made.save(tmp_path, rank, events, 3, clock)
    compared = stepscope.load(tmp_path).ranks()
    assert column(compared, "clock_offset_ns") == [0, 300 * US, -4_000 * US]
    assert column(compared, "wait_ns") == [100 * US, 100 * US, 0]


def test_a_collective_that_one_capture_lost_does_not_shift_the_others(tmp_path):
    for rank in range(2):
        events = [made_traces.annotation("ProfilerStep#0", 0, 20_000)]
        for link in range(1 + rank, 4):
            start, end = 5_000 * link + 700 * rank, 5_000 * link + 1_000
            events += [made_traces.call(link * 100, 10, link), made.collective(start, end, link)]
        made.save(tmp_path, rank, events)
    compared = stepscope.load(tmp_path).ranks()
    assert column(compared, "wait_ns") == [1_400 * US, 0]
    assert "1 of 5 collectives" in compared.warnings[0]["message"]


@pytest.mark.parametrize("noted_late", [0, 2_000, 20_000])
def test_a_wait_for_gloo_is_exposed_even_if_its_end_is_noted_late(tmp_path, noted_late):
    gloo = made_traces.host("user_annotation", "gloo:all_reduce", 1_000, 11_000 + noted_late, tid=9)
    events = [op("c10d::allreduce_", 900, 50), gloo, op("aten::mm", 1_000, 3_000), op("aten::add_", 12_000, 30_000)]
    assert made_traces.select(made_traces.load(tmp_path, events), "SELECT exposed_ns FROM collectives") == [
        (8_000 * US,)
    ]


def test_missing_ranks_are_named_and_bandwidth_becomes_a_bound(tmp_path):
    made.late_job(tmp_path, 6, 3)
    for rank in (2, 3, 5):
        (tmp_path / f"rank{rank}.json").unlink()
    compared = stepscope.load(tmp_path).ranks()
    assert (compared.straggler, compared.missing_ranks, column(compared, "rank")) == (None, [2, 3, 5], [0, 1, 4])
    assert list(warning_counts(compared)) == ["ranks_missing"]
    assert "missing: 2-3, 5" in compared.warnings[0]["message"]
    assert compared.collectives[0]["includes_waiting"]


@pytest.mark.parametrize(
    ("pids", "first_steps", "ranks", "note"),
    [
        ((1, 2), (0, 0), [0, 1], "rank_assumed"),
        ((1, 1), (0, 0), [0, 1], "rank_assumed"),  # containers on two hosts
        ((1, 2), (0, 8), [0, 1], "rank_assumed"),
        ((1, 1), (0, 8), [0], "windows_of_one_process"),
    ],
)
def test_files_without_a_rank_are_two_ranks_or_two_windows(tmp_path, pids, first_steps, ranks, note):
    for name, pid, first in zip("ab", pids, first_steps, strict=True):
        events = [event for at in range(first, first + 3) for event in made.step(at, COMPUTE, COMPUTE)]
        events = [each | {"pid": each["pid"] and pid, "ts": each["ts"] + (name == "b")} for each in events]  # no copies
        made_traces.write(tmp_path / f"{name}.json", events)
    compared = stepscope.load(tmp_path).ranks()
    assert (column(compared, "rank"), sum(column(compared, "steps"))) == (ranks, 6)
    assert warning_counts(compared).keys() & {"rank_assumed", "windows_of_one_process", "ranks_missing"} == {note}


def test_the_text_names_the_straggler_even_if_its_row_would_be_cut(tmp_path):
    text = command("ranks", made.late_job(tmp_path, 5, 4), "--limit", "2").out
    assert text.startswith("Rank 4 is the straggler: 10.0 ms late a step, in forward on the device at")
    assert "\n   4 " in text and "all_reduce" in text
    assert max(map(len, text.splitlines())) <= 80
