"""What the job notes for findings, and how a sampled stack is read."""

import dis
import os
import time

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from stepscope.analyses.common.stacks import NO_LINE, StackFrame
from stepscope.capture.process.other_threads import line_at
from stepscope.capture.sampling.sampler import callee_at
from stepscope.capture.tracing.needless_nodes import NeedlessNodes
from stepscope.diagnose.activities import Activity, evident_activity
from stepscope.diagnose.assumptions import Spread
from stepscope.diagnose.budget.pieces import Piece
from stepscope.diagnose.candidates import Candidate
from stepscope.diagnose.remedies import Advice


def test_calls_are_named_as_the_source_spells_them():
    def lines(file, np, rows):
        time.sleep(float(len(rows)))
        os.fsync(file.fileno())
        np.linalg.norm(rows).sum()
        return rows @ rows

    names = [callee_at(lines.__code__, each.offset) for each in dis.get_instructions(lines)]
    assert list(dict.fromkeys(filter(None, names))) == [
        *("len", "float", "time.sleep", "file.fileno", "os.fsync"),
        *("np.linalg.norm", "np.linalg.norm.sum", "operator"),
    ]


def test_the_jump_that_ends_a_loop_has_a_line_of_the_loop():
    def count(values):
        total = 0
        for value in values:
            if value:
                total += 1

    code = count.__code__
    jumps = [each.offset for each in dis.get_instructions(code) if each.opname == "JUMP_BACKWARD"]
    assert jumps and all(line_at(code, offset) > code.co_firstlineno + 1 for offset in jumps)


@pytest.mark.parametrize(
    ("files", "callee", "activity"),
    [
        ([], "log.write", Activity.IO),
        ([], "sleep", Activity.SLEEP),
        ([], "np.linalg.svd", Activity.NUMPY),
        ([], "torch.mm", None),
        (["/env/site-packages/torch/serialization.py", "/usr/lib/python3.11/copy.py"], None, Activity.IO),
        (["/env/site-packages/numpy/lib/_npyio_impl.py"], None, Activity.IO),
        (["/usr/lib/python3.12/logging/__init__.py", "/usr/lib/python3.12/traceback.py"], None, Activity.IO),
        (["/env/site-packages/sklearn/metrics/_ranking.py"], None, Activity.NUMPY),
        (["/usr/lib/python3.11/queue.py", "/usr/lib/python3.11/threading.py"], None, Activity.SLEEP),
        (["/env/site-packages/torch/nn/parallel/parallel_apply.py", "/usr/lib/python3.11/threading.py"], None, None),
        (["torch/_dynamo/convert_frame.py", "logging/__init__.py"], None, Activity.COMPILING),
    ],
)
def test_what_a_stack_is_doing(files, callee, activity):
    frames = [StackFrame("main", "/home/json/train.py", 1, True), *(StackFrame("f", file, 1) for file in files)]
    assert evident_activity(frames, callee) is activity


class Steps:
    """Three layers. Gives the layers whose products are wholly needless, and those that are partly so."""

    def __init__(self):
        self.layers = [nn.Linear(8, 8, bias=False) for _ in range(3)]
        self.needless = NeedlessNodes()

    def run(self, *optimizers, inputs=None, through=lambda layer, x: layer(x), wanted=()):
        x, numbers = torch.ones(2, 8) if inputs is None else inputs, []
        for layer in self.layers:
            x = through(layer, x)
            numbers.append(x.grad_fn._sequence_nr())
        self.needless.backward_begins(((x,), (), False, False, wanted), {"accumulate_grad": True}, optimizers)
        found = self.needless.result()
        keys = ("needless_nodes", "partly_needless_nodes")
        return tuple([at for at, number in enumerate(numbers) if number in found.get(key, ())] for key in keys)

    def optimizer(self, *layers, lr=0.1):
        return torch.optim.SGD([self.layers[at].weight for at in layers], lr=lr)


@pytest.mark.parametrize(
    ("trained", "expected"), [((2,), ([0, 1], [2])), ((0,), ([], [1, 2])), ((0, 1, 2), ([], []))], ids=str
)
def test_nodes_that_serve_only_weights_outside_the_optimizer(trained, expected):
    steps = Steps()
    assert steps.run(steps.optimizer(*trained)) == expected


def test_a_rate_of_zero_updates_nothing_but_a_second_optimizer_does():
    steps = Steps()
    assert steps.run(steps.optimizer(2), steps.optimizer(0, 1)) == ([], [])
    assert steps.run(steps.optimizer(2), steps.optimizer(0, 1, lr=0)) == ([0, 1], [2])


def test_gradients_that_the_program_may_use_itself_are_needed():
    steps = Steps()
    assert steps.run() == ([], [])
    assert steps.run(steps.optimizer(2), wanted=(steps.layers[0].weight,)) == ([], [])
    assert steps.run(steps.optimizer(2), inputs=torch.ones(2, 8, requires_grad=True))[0] == []


def test_weights_that_are_updated_by_hand_or_through_a_master_copy_are_needed():
    steps = Steps()
    assert steps.run(steps.optimizer(2))[0]
    with torch.no_grad():
        steps.layers[0].weight -= 0.1
    assert steps.run(steps.optimizer(2)) == ([], [])

    steps = Steps()
    masters = torch.optim.SGD([nn.Parameter(layer.weight.detach().clone()) for layer in steps.layers[:2]])
    assert steps.run(steps.optimizer(2), masters) == ([], [])


def test_reentrant_checkpointing_hides_its_weights_and_so_is_needed():
    steps = Steps()

    def through(layer, x):
        return checkpoint(layer, x, use_reentrant=True) if layer is steps.layers[1] else layer(x)

    assert 1 not in steps.run(steps.optimizer(2), through=through)[0]


@pytest.mark.parametrize(("input_ns", "samples"), [(21e6, 0), (0.1e6, 1)])
def test_a_stray_sample_does_not_make_a_timed_phase_uncertain(input_ns, samples):
    timed, stray = (
        Piece(phase="input", place=NO_LINE, ns=input_ns),
        Piece(phase="other", place=NO_LINE, ns=7e5, samples=1),
    )
    candidate = Candidate(title="", remedy=Advice(""), evidence=[], spread=Spread(1, 1), cuts={timed: 1, stray: 1})
    assert candidate.samples == samples
