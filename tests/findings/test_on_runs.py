"""Findings on programs that really run. A sleep has a known length; other faults are checked by kind and line."""

import re

import pytest

from findings.promises import check_promises, occasional_ns
from programs import MS, record
from stepscope import StepscopeError


def by_kind(run):
    findings = run.profile.summary().findings
    savings = [each["saving_ns"] for each in findings if not each["one_off_ns"]]
    assert savings == sorted(savings, reverse=True)
    assert all(each["file"] == str(run.script) for each in findings if each["kind"] != "tiny_ops")
    return {each["kind"]: each for each in reversed(findings)}


@pytest.fixture(scope="module")
def many_faults(tmp_path_factory):
    return record(
        tmp_path_factory.mktemp("faults"),
        """
        class Slow(TensorDataset):
            def __getitem__(self, index):
                time.sleep(0.005)  # input
                return super().__getitem__(index)
        def score():
            deadline = time.perf_counter() + 0.02
            while time.perf_counter() < deadline: sum(range(100))  # python
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        junk = [[] for _ in range(300_000)]
        for step, (batch,) in enumerate(DataLoader(Slow(torch.randn(160, 4)), batch_size=4)):
            model(batch).sum().backward()
            score()
            if step % 10 == 9:
                time.sleep(0.2)  # io
            if step % 10 == 3:
                deadline = time.perf_counter() + 0.2  # By the clock, or on a busy machine it would dwarf the others.
                while time.perf_counter() < deadline: gc.collect()  # gc
            optimizer.step()
        """,
    )


def test_each_fault_has_its_kind_and_line(many_faults):
    findings = by_kind(many_faults)
    markers = {"input_wait": "input", "python": "python", "io": "io", "gc": "gc"}
    assert {kind: findings[kind]["line"] for kind in markers} == {
        kind: many_faults.line(marker) for kind, marker in markers.items()
    }
    assert findings["input_wait"]["function"] == "Slow.__getitem__"


def test_a_cost_in_every_tenth_step_is_averaged_over_all(many_faults):
    assert 15 * MS < by_kind(many_faults)["io"]["saving_ns"] < 35 * MS


def test_no_time_is_claimed_twice(many_faults):
    summary = many_faults.profile.summary()
    assert 0.7 < sum(each["saving_ns"] for each in summary.findings) / summary.step_mean_ns < 1


@pytest.mark.slow
def test_a_line_that_the_window_missed_leaves_the_median_step_and_shortens_the_mean(many_faults):
    check_promises(many_faults.profile)
    place = f"program.py:{many_faults.line('io')}"
    assert many_faults.profile.whatif(remove=f"line={place}").saving_ns < 2 * MS
    assert 15 * MS < occasional_ns(many_faults.profile, place) < 35 * MS
    with pytest.raises(StepscopeError, match="matches nothing that was recorded"):
        many_faults.profile.whatif(remove="line=program.py:999")


def test_the_summary_leads_with_findings(many_faults):
    text = many_faults.process.stderr
    assert text.index("1. Save about") < text.index("Phase")
    assert f"program.py:{many_faults.line('io')}" in text


def test_whatif_speaks_of_watched_steps(many_faults):
    result, steps = many_faults.profile.whatif(remove="phase=input"), many_faults.steps
    inputs = sorted(step["input_ns"] for step in steps if step["steady"])
    assert result.replay_ns == pytest.approx(result.step_ns, rel=0.01)
    assert result.saving_ns == pytest.approx(inputs[len(inputs) // 2], rel=0.25)


@pytest.mark.slow
def test_the_slow_line_is_found_inside_loader_workers(tmp_path):
    run = record(
        tmp_path,
        """
        def collate(samples):
            time.sleep(0.03)  # slow
            return torch.stack([sample for sample, in samples])
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        idle = iter(DataLoader(range(4), num_workers=2))
        for batch in DataLoader(TensorDataset(torch.randn(100, 4)), batch_size=4, num_workers=1, collate_fn=collate):
            model(batch).sum().backward()
            optimizer.step()
        """,
    )
    finding = by_kind(run)["input_wait"]
    assert (finding["line"], finding["title"]) == (run.line("slow"), "Waiting for 1 DataLoader worker")
    check_promises(run.profile)
    waited = run.profile.whatif(remove="phase=input").saving_ns
    removed, halved = (run.profile.whatif(**change).saving_ns for change in changes(f"program.py:{run.line('slow')}"))
    assert 15 * MS < removed <= waited + 1 and halved == pytest.approx(15 * MS, rel=0.4)


def changes(place):
    return {"remove": f"line={place}"}, {"speedup": f"line={place}:2"}


@pytest.mark.slow
def test_idle_workers_are_not_blamed_for_the_cost_of_handing_over(tmp_path):
    run = record(
        tmp_path,
        """
        class SlowToArrive:
            __reduce__ = lambda self: (time.sleep, (0.02,))
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for _ in DataLoader(range(40), num_workers=1, collate_fn=lambda samples: SlowToArrive()):
            model(torch.ones(4)).sum().backward()
            optimizer.step()
        """,
    )
    finding = by_kind(run)["input_wait"]
    assert "num_workers=0" in finding["fix"] and 15 * MS < finding["saving_ns"] < 30 * MS


@pytest.mark.slow
def test_a_slow_sampler_is_told_from_slow_workers_and_those_from_idle_ones(tmp_path):
    def finding(in_sampler, in_worker):
        (folder := tmp_path / str(in_sampler)).mkdir()
        body = f"""
        def indices():
            for _ in range(40):
                yield [time.sleep({in_sampler}) or 0]
        idle = iter(DataLoader(range(4), num_workers=12))
        model = mlp()
        for _ in DataLoader([0], batch_sampler=indices(), num_workers=1, collate_fn=lambda _: time.sleep({in_worker})):
            model(torch.ones(4)).sum().backward()
        """
        return by_kind(record(folder, body))["input_wait"]

    assert "sampler" in finding(0.03, 0)["title"]
    assert "cannot keep up" in finding(0, 0.03)["fix"]


@pytest.fixture(scope="module")
def loops(tmp_path_factory):
    return record(
        tmp_path_factory.mktemp("loops"),
        """
        class ClipRows(torch.autograd.Function):
            forward = staticmethod(lambda context, rows: rows.clone())
            @staticmethod
            def backward(context, rows):
                return torch.stack([row / row.norm().clamp(min=1) for row in rows])  # rows
        model, cell, batch, large = mlp(), nn.GRUCell(4, 4), torch.randn(900, 4), torch.randn(900, 900)
        optimizer = torch.optim.SGD([*model.parameters(), *cell.parameters()], lr=0.01)
        for step in range(40):
            state = model(batch)
            for _ in range(30):
                state = cell(state, state)  # chain
            ClipRows.apply(state).sum().backward()
            if step % 10 == 9:
                for _ in range(12): large @ large  # unseen
            sum(range(400_000))  # python
            optimizer.step()
            if step % 10 == 9:
                with torch.no_grad():
                    for row in batch.repeat(4, 1).split(1): model(row)  # evaluation
        """,
    )


@pytest.mark.slow
def test_loops_are_blamed_in_backward_and_in_evaluation_but_not_where_they_feed_on_themselves(loops):
    findings = loops.profile.summary().findings
    lines = {each["line"]: each["kind"] for each in findings if each["kind"] in ("tiny_ops", "unbatched")}
    assert lines == {loops.line("rows"): "tiny_ops", loops.line("evaluation"): "unbatched"}
    times = {row["line"]: row["time_ns"] for row in loops.profile.lines().rows}
    assert min(times[loops.line("rows")], times[loops.line("chain")]) > 0.03 * sum(times.values())


@pytest.mark.slow
def test_a_large_cost_that_the_window_missed_is_named_with_the_step_to_record(loops):
    (note,) = [each["message"] for each in loops.profile.summary().warnings if each["code"] == "work_outside_window"]
    assert note.startswith(f"program.py:{loops.line('unseen')} takes") and re.search(r"--window-start \d*9\.$", note)


@pytest.mark.slow
def test_whatif_removes_a_lines_python_and_says_that_medians_hide_rare_costs(loops):
    result = loops.profile.whatif(remove=f"line=program.py:{loops.line('python')}")
    other = sorted(step["other_ns"] for step in loops.steps if step["steady"] and step["kind"] == "train")
    # A busy machine spreads the steps out, so the saving is held against their middle half.
    assert 0.7 * other[len(other) // 4] < result.saving_ns < 1.3 * other[3 * len(other) // 4]
    assert "uneven_steps" in [each["code"] for each in result.warnings]
    with pytest.raises(StepscopeError, match="and then how many times faster"):
        loops.profile.whatif(speedup="line=program.py:7")


@pytest.mark.slow
def test_workers_that_are_restarted_each_epoch(tmp_path):
    run = record(
        tmp_path,
        """
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        loader = DataLoader(TensorDataset(torch.randn(16, 4)), batch_size=4, num_workers=2)
        for epoch in range(8):
            for batch, in loader:  # loop
                model(batch).sum().backward()
                optimizer.step()
        """,
    )
    finding = by_kind(run)["input_wait"]
    assert finding["line"] == run.line("loop") and "persistent_workers" in finding["fix"]


@pytest.mark.slow
def test_needless_gradients_float64_and_a_loop_of_tiny_operators(tmp_path):
    run = record(
        tmp_path,
        """
        body = nn.Sequential(*(nn.Linear(512, 512) for _ in range(6)))
        head, wide = nn.Linear(512, 4), torch.randn(600, 600, dtype=torch.float64)
        optimizer = torch.optim.SGD(head.parameters(), lr=0.01)
        batch, totals = torch.randn(256, 512), torch.zeros(1500)
        for step in range(24):
            features = body(batch)  # body
            head(features).sum().backward()
            optimizer.step()
            wide @ wide @ wide  # double
            for index in range(1500):
                totals[index] += 1  # tiny
        """,
    )
    findings = by_kind(run)
    markers = {"needless_grad": "body", "dtype": "double", "tiny_ops": "tiny"}
    assert {kind: findings[kind]["line"] for kind in markers} == {kind: run.line(at) for kind, at in markers.items()}
    assert findings["needless_grad"]["lines_to_change"] == []  # the line that calls it is the one that pays
    assert "Sequential" in findings["needless_grad"]["evidence"][0]


@pytest.mark.slow
def test_settings_are_traced_to_the_lines_that_made_them(tmp_path):
    run = record(
        tmp_path,
        """
        torch.set_num_threads(8 * len(os.sched_getaffinity(0)))  # threads
        torch.autograd.set_detect_anomaly(True)  # anomaly
        model = nn.Sequential(*(nn.Tanh() for _ in range(60)), nn.Linear(4, 4))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        large = torch.zeros(1 << 20)
        for step in range(20):
            model(torch.ones(2, 4, requires_grad=True)).sum().backward()
            optimizer.step()
            for _ in range(6):
                large.sum()
        """,
    )
    assert by_kind(run)["debug"]["line"] == run.line("anomaly")
    assert run.sql("SELECT line FROM settings WHERE name = 'threads'")[-1] == (run.line("threads"),)


@pytest.mark.slow
def test_recompilation_is_found_though_it_passes_for_warm_up(tmp_path):
    run = record(
        tmp_path,
        """
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        @torch.compile(backend="eager", dynamic=False)
        def loss_of(batch):
            return model(batch).sum()
        for step in range(20):
            loss_of(torch.ones(1 + min(step, 4), 4)).backward()  # call
            optimizer.step()
        """,
    )
    finding = by_kind(run)["recompile"]
    assert finding["line"] == run.line("call")
    assert "compiled again 4 times" in finding["evidence"][1] and "size mismatch" in " ".join(finding["evidence"])
    ((repeated,),) = run.sql("SELECT sum(duration_ns) FROM compilations WHERE earlier > 0")
    assert (finding["saving_high_ns"], finding["one_off_ns"]) == (0, pytest.approx(repeated, rel=0.2))
    expected = r"Save about [\d.]+ m?s once \(estimated, .+? to .+?, \d+% of all steps' time\): recompile"
    assert re.search(expected, " ".join(run.process.stderr.split()))
    check_promises(run.profile)


@pytest.mark.slow
def test_a_sleep_in_one_step_is_no_cost_per_step(tmp_path):
    run = record(
        tmp_path,
        """
        model = mlp()
        for step in range(30):
            time.sleep(0.02)  # always
            batch = torch.ones(4)
            output = model(batch)
            loss = output.sum()
            loss.backward()
            if step == 20:
                time.sleep(0.6)  # once
        """,
    )
    findings = {each["line"]: each for each in check_promises(run.profile)}
    once, always = findings[run.line("once")], findings[run.line("always")]
    assert (once["saving_ns"], once["one_off_ns"]) == (0, pytest.approx(600 * MS, rel=0.2))
    assert re.match(r"It takes \d{3} ms in step 2[01] alone", once["evidence"][0])
    assert always["one_off_ns"] == 0 < always["saving_ns"]


@pytest.mark.slow
def test_a_loop_whose_operators_are_now_and_then_interrupted_is_not_plain_python(tmp_path):
    run = record(
        tmp_path,
        """
        import functools, itertools
        library = torch.library.Library("busy", "DEF")
        library.define("touch(Tensor x) -> ()")
        # Made of built-ins, so that the pauses have no line of their own, like those of a busy machine.
        waits = map(time.sleep, itertools.cycle([0.05] + [0] * 99))
        library.impl("touch", functools.partial(next, waits), "CPU")
        model, x, touch = mlp(), torch.ones(4), torch.ops.busy.touch.default._op
        for step in range(20):
            model(x).sum().backward()
            for _ in range(200): touch(x)  # loop
        """,
    )
    kinds = [each["kind"] for each in run.profile.summary().findings if each["line"] == run.line("loop")]
    assert "python" not in kinds and kinds


def test_necessary_work_is_no_finding_however_large(tmp_path):
    run = record(
        tmp_path,
        """
        model = nn.Sequential(nn.Linear(512, 1024), nn.GELU(), nn.Dropout(), nn.Linear(1024, 512))
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        batch = torch.randn(1024, 512)
        for step in range(20):
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()
        """,
    )
    assert run.profile.summary().findings == []
    assert "No known fault" in run.process.stderr
