"""What an NVTX tool hears of annotations and of the Nsight collector. One program makes all the calls."""

import pytest

import stepscope
from nvtx_listener import listen, nested

PROGRAM = """
    import contextlib, math, threading
    import stepscope
    from stepscope import annotate, mark, task

    @annotate("decorated")
    def decorated(fail=False):
        if fail:
            raise KeyError

    def annotations(when):
        part(f"forms {when}")
        with annotate("block", 1, torch.ones(2)):
            explicit = annotate("explicit").start()
            decorated()
            explicit.stop()
            explicit.stop()

        part(f"labels {when}")
        with annotate("step", tag="##"), annotate('größe "層" \\\\ 🔥'), annotate("lone \\ud800"):
            pass

        part(f"exception {when}")
        with contextlib.suppress(KeyError), annotate("outer"):
            decorated(fail=True)

        part(f"out of order {when}")
        first, second = annotate("first").start(), annotate("second").start()
        first.stop()
        mark("between")
        second.stop()

        part(f"tasks {when}")
        load, decode = task("load").start(), task("décode").start()
        load.stop()
        elsewhere = threading.Thread(target=decode.stop)
        elsewhere.start()
        elsewhere.join()
        mark("épopée", 3)

        part(f"wrap {when}")
        layer = nn.Linear(2, 2)
        with stepscope.wrap(math, "sqrt"), stepscope.wrap(layer):
            layer(torch.ones(2))
            with contextlib.suppress(ValueError):
                math.sqrt(-1)
        math.sqrt(4)

    annotations("alone")
    with stepscope.profile(os.environ["STEPSCOPE_RUNS"]):
        annotations("in a profile")

    def loop(name, steps):
        part(name)
        output = os.path.join(os.path.dirname(__file__), name)
        with stepscope.profile(output, schedule=[(stepscope.Nsight(), 1, 3)]):
            for number in range(steps):
                mark(f"work {number}")
                stepscope.step()

    loop("window", 4)
    loop("left early", 1)

    from stepscope.compat import xformers
    part("xformers")
    with xformers.profile(os.path.dirname(__file__), schedule=[(xformers.NsightProfiler, 1, 3)]):
        for number in range(4):
            mark(f"work {number}")
            xformers.step()
"""

with_and_without_a_profile = pytest.mark.parametrize("when", ["alone", "in a profile"])


@pytest.fixture(scope="module")
def heard(tmp_path_factory):
    return listen(tmp_path_factory.mktemp("nvtx"), PROGRAM)


@with_and_without_a_profile
@pytest.mark.slow(keep=1)
def test_each_form_of_annotate_is_one_range(heard, when):
    assert heard.parts[f"forms {when}"] == [
        *[("push", "block"), ("start", "explicit")],
        *nested("decorated"),
        *[("end", "explicit"), ("pop", "block")],
    ]


@with_and_without_a_profile
def test_labels_arrive_with_their_tag_and_in_any_script(heard, when):
    assert heard.parts[f"labels {when}"] == nested("## step ##", 'größe "層" \\ 🔥', "lone ?")


@with_and_without_a_profile
def test_an_exception_closes_its_ranges(heard, when):
    assert heard.parts[f"exception {when}"] == nested("outer", "decorated")


@with_and_without_a_profile
def test_stopping_out_of_order_closes_one_range_each_time(heard, when):
    assert heard.parts[f"out of order {when}"] == [
        *[("start", "first"), ("start", "second")],
        *[("end", "first"), ("mark", "between"), ("end", "second")],
    ]


@with_and_without_a_profile
def test_tasks_overlap_and_end_on_any_thread(heard, when):
    assert heard.parts[f"tasks {when}"] == [
        ("start", "load"),
        ("start", "décode"),
        ("end", "load"),
        ("end", "décode"),
        ("mark", "épopée"),
    ]


@with_and_without_a_profile
def test_wrapped_calls_are_ranges_until_the_undo(heard, when):
    assert heard.parts[f"wrap {when}"] == nested("Linear.forward") + nested("math.sqrt")


def test_the_profile_keeps_what_nvtx_heard(heard):
    names = {row["name"] for row in stepscope.load(heard.program.folder).sql("SELECT name FROM annotations").rows}
    assert names >= {"block", "## step ##", "décode", "épopée", "math.sqrt"}


@pytest.mark.parametrize("part", ["window", "xformers"])
def test_nsight_gets_a_range_for_the_window_and_for_each_of_its_steps(heard, part):
    assert heard.parts[part] == [
        ("mark", "work 0"),
        ("start", "stepscope"),
        *[("start", "step 1"), ("mark", "work 1"), ("end", "step 1")],
        *[("start", "step 2"), ("mark", "work 2"), ("end", "step 2")],
        ("end", "stepscope"),
        ("mark", "work 3"),
    ]


def test_leaving_a_window_early_ends_its_ranges(heard):
    assert heard.parts["left early"][-2:] == [("end", "step 1"), ("end", "stepscope")]


def test_nothing_is_left_open_or_warned_of(heard):
    assert heard.left_open == []
    assert "Warning" not in heard.program.process.stderr
