"""`stepscope.wrap`. A compiled extension is wrapped in the fused operator example."""

import copy
import io
import json
import math
import pickle
import weakref

import pytest
import torch
from torch import nn

import stepscope
from profiles import calls, sql
from stepscope import wrap

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def ranges(action):
    with stepscope.profile() as profile:
        action()
    return [name for (name,) in sql(profile, "SELECT name FROM annotations")]


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, gradient):
        return 3 * ctx.saved_tensors[0] ** 2 * gradient


def test_an_autograd_function_is_wrapped_in_both_directions():
    x = torch.full((2, 5), 2.0, requires_grad=True)
    before = dict(vars(Cube))
    with wrap(Cube, "forward"), wrap(Cube, "backward"), stepscope.profile() as profile:
        Cube.apply(nn.Identity()(x)).sum().backward()
    assert x.grad.unique().item() == 12
    assert sql(profile, "SELECT name, phase, shapes FROM events WHERE name LIKE 'Cube.%'") == [
        ("Cube.forward", "forward", "[[], [2, 5]]"),
        ("Cube.backward", "backward", "[[], [2, 5]]"),
    ]
    assert dict(vars(Cube)) == before


def test_wrapping_twice_changes_nothing_and_undo_restores():
    original = math.sqrt
    first = wrap(math, "sqrt")
    kept = math.sqrt
    assert wrap(math, "sqrt") is first
    assert ranges(lambda: math.sqrt(4)) == ["math.sqrt"]
    first.undo()
    first.undo()
    assert math.sqrt is original
    assert ranges(lambda: kept(4)) == []


def test_every_kind_of_method_keeps_its_binding():
    class Base:
        def plain(self, x):
            return self, x

        @classmethod
        def bound(cls, x):
            return cls, x

        @staticmethod
        def static(x):
            return x

    class Derived(Base):
        builtin = abs

    instance, results = Derived(), []
    wrappings = [wrap(Derived, name) for name in ("plain", "bound", "static", "builtin")]
    found = ranges(
        lambda: results.extend([instance.plain(1), instance.bound(2), instance.static(3), instance.builtin(-4)])
    )
    assert results == [(instance, 1), (Derived, 2), 3, 4]
    assert found == ["Derived.plain", "Derived.bound", "Derived.static", "Derived.builtin"]
    assert ranges(lambda: Base().plain(1)) == []
    for wrapping in wrappings:
        wrapping.undo()
    assert {"plain", "bound", "static", "builtin"} & vars(Derived).keys() == {"builtin"}


def test_keyword_arguments_are_recorded_in_the_order_of_the_signature():
    class Layer:
        def run(self, first, second=2, *more, third=3, **others):
            pass

    with wrap(Layer, "run"), stepscope.profile() as profile:
        Layer().run(second=20, first=10)
        Layer().run(10, third=30)
        Layer().run(10, 20, 21, third=30)
        Layer().run(other=40, first=10)
    found = [json.loads(values) for (values,) in sql(profile, "SELECT arguments FROM annotations")]
    assert found == [[10, 20], [10, 2, 30], [10, 20, 21, 30], [10, 2, 3, 40]]


def test_a_module_instance_is_wrapped_alone_and_its_copies_use_their_own_weights():
    model, x = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)), torch.ones(1, 2)
    expected = model(x)
    wrapping = wrap(model[0])
    assert wrap(model, "0") is wrapping
    assert ranges(lambda: model(x)) == ["Linear.forward"]
    pickled = pickle.dumps(model)
    assert b"stepscope" not in pickled
    for other in (copy.deepcopy(model), pickle.loads(pickled)):
        assert torch.equal(other(x), expected)
        nn.init.zeros_(other[0].weight)
        assert not torch.equal(other(x), expected)
    assert torch.equal(torch.jit.script(model)(x), expected)
    wrapping.undo()
    assert "forward" not in vars(model[0])


@pytest.mark.parametrize("make", [torch.jit.script, lambda model: torch.jit.trace(model, torch.ones(1, 2))])
def test_scripted_and_traced_modules_still_run_and_save(make):
    plain = nn.Linear(2, 2)
    model, x, results = make(plain), torch.ones(1, 2), []
    with wrap(model, "forward") as wrapping:
        assert wrap(model, "forward") is wrapping
        assert ranges(lambda: results.append(model(x))) == ["Linear.forward"]
        vars(model)["__name__"] = "named"
        assert ranges(lambda: model.forward(x)) == ["named.forward"]
        assert "linear" in model.code
        torch.jit.save(model, saved := io.BytesIO())
        results.append(copy.deepcopy(model)(x))
    saved.seek(0)
    assert all(torch.equal(each, plain(x)) for each in (*results, torch.jit.load(saved)(x)))
    assert ranges(lambda: model(x)) == []


def test_a_script_method_is_wrapped_on_its_class():
    class Scale(torch.jit.ScriptModule):
        def __init__(self, factor):
            super().__init__()
            self.factor = nn.Parameter(torch.tensor(factor))

        @torch.jit.script_method
        def forward(self, x):
            return self.factor * x

    earlier, results = Scale(2.0), []
    with wrap(Scale, "forward") as wrapping:
        assert wrap(Scale, "forward") is wrapping
        models = earlier, Scale(3.0)
        assert ranges(lambda: results.extend(each(torch.ones(())) for each in models)) == ["Scale.forward"] * 2
    assert [*results, earlier(torch.ones(()))] == [2, 3, 2]
    assert "forward" not in vars(Scale)


def replica_of(layer, weight):
    """What `nn.DataParallel` makes for each GPU."""
    replica = layer._replicate_for_data_parallel()
    replica.weight, replica.bias = weight, None
    return replica


def test_a_replica_of_a_wrapped_instance_uses_its_own_weights_and_is_freed_at_once():
    layer, x, results = nn.Linear(1, 1), torch.ones(1), []
    before = set(vars(layer))
    with wrap(layer), wrap(layer, "extra_repr"):
        replica = replica_of(layer, torch.full((1, 1), 7.0))
        assert ranges(lambda: results.append(replica(x))) == ["Linear.forward"]
        for other in (copy.copy(layer), copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
            assert set(vars(other)) == before
        reference, replica = weakref.ref(replica), None
        assert results == [7] and reference() is None
    assert set(vars(layer)) == before


def test_a_wrapped_instance_of_torchs_own_class_is_still_compiled():
    layer, graphs = nn.Linear(1, 1), []
    with wrap(layer):
        torch.compile(layer, backend=lambda graph, _: graphs.append(graph) or graph)(torch.ones(1))
    assert len(graphs) == 1


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("is_wrapped_first", [True, False])
def test_an_optimizers_step_is_wrapped_beside_a_scheduler(is_wrapped_first):
    weight = torch.zeros((), requires_grad=True)
    weight.grad, optimizer = torch.ones(()), torch.optim.SGD([weight], lr=1)
    if is_wrapped_first:
        wrap(optimizer, "step")
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, gamma=0.5)
    with wrap(optimizer, "step"):
        assert ranges(lambda: (optimizer.step(), scheduler.step())) == ["SGD.step"]
    assert ranges(optimizer.step) == [] and weight == -1.5


def test_torchscript_compiles_the_methods_of_a_wrapped_class():
    def function(x):
        return x + 1

    class Layer(nn.Module):
        def forward(self, x):
            return doubled(function(self.part(x)))

        def part(self, x):
            return torch.relu(x)

    before = torch._jit_internal.get_closure
    with wrap(Layer), wrap(Layer, "part"):
        assert torch.jit.script(Layer())(torch.tensor([-1, 2])).tolist() == [2, 6]
    assert torch._jit_internal.get_closure is before


def doubled(x):
    return 2 * x


@pytest.mark.parametrize("make", [torch.jit.script, lambda function: torch.jit.trace(function, torch.ones(2))])
def test_a_script_function_takes_its_own_name(make):
    function, other = make(doubled), torch.jit.trace(lambda x: x + 1, torch.ones(2))
    with wrap(function, "forward") as wrapping:
        assert wrap(function, "forward") is wrapping
        assert ranges(lambda: (function(torch.ones(2)), other(torch.ones(2)))) == ["doubled"]
        function.__name__ = "renamed"
        with stepscope.profile() as profile:
            assert function(torch.ones(2)).tolist() == [2, 2]
        assert calls(profile)["renamed"] == 1
        assert torch.jit.trace(lambda x: function(x) + 1, torch.ones(2))(torch.ones(2)).tolist() == [3, 3]
    function.__name__ = "ScriptFunction"
    assert type(function) is torch.jit.ScriptFunction


def test_an_exception_leaves_no_range_open():
    layer = nn.Linear(2, 2)
    with wrap(layer), stepscope.profile() as profile:
        with pytest.raises(RuntimeError, match="shapes cannot be multiplied") as caught:
            layer(torch.ones(1, 3))
        torch.ones(2).sin()
    assert not [entry for entry in caught.traceback if "stepscope" in entry.path.parts]
    assert sql(profile, "SELECT parent FROM events WHERE name IN ('aten::sin', 'Linear.forward')") == [(None,), (None,)]


@pytest.mark.parametrize(
    ("owner", "name", "error", "cause"),
    [
        (math, "missing", AttributeError, "missing"),
        (math, "pi", TypeError, "math.pi is not a function"),
        (nn, "Linear", TypeError, "not a function"),
        (nn.ModuleList(), "__getitem__", TypeError, "wrap ModuleList, not an instance"),
        (list, "append", TypeError, "cannot be replaced"),
    ],
)
def test_what_cannot_be_wrapped_is_refused(owner, name, error, cause):
    with pytest.raises(error, match=cause):
        wrap(owner, name)
