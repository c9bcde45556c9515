"""A window that records allocations neither hides torch's native warnings nor adds one."""

import torch

import stepscope


def test_a_native_warning_is_printed_and_the_allocator_stays_quiet(tmp_path, capfd):
    earlier = [[torch.ones(1) for _ in range(900)] for _ in range(3)]
    observer = torch.profiler.ExecutionTraceObserver().register_callback(str(tmp_path / "graph.json"))
    with stepscope.profile(collectors=stepscope.Memory()) as profile:
        while earlier:
            earlier.pop()
            profile.step()
        observer.start()  # It says so in a native warning.
        observer.unregister_callback()
    printed = capfd.readouterr().err
    assert "Enabling Execution Trace Observer" in printed and "Memory block of unknown size" not in printed
