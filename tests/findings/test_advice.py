"""A fix that is followed to the letter works."""

import inspect
import re

import pytest
import torch
from torch import nn

from made_steps import profile_of
from programs import record
from reading import made_traces as made
from stepscope.diagnose.assumptions import SAVED_BY_FUSING
from stepscope.diagnose.frameworks import fix_under
from stepscope.diagnose.remedies import Autocast, Compile, LoaderOption, OptimizerOption, Switch, WorkerCount
from stepscope.diagnose.rules.communication import unsynced_buffers
from stepscope.diagnose.rules.optimizer import WITH_FOREACH, WITHOUT_OPTIONS

OPTIMIZERS = {each.__name__: each for each in vars(torch.optim).values() if inspect.isclass(each)}
del OPTIMIZERS["Optimizer"]


def fixes_for(folder, *optimizers, backward=None):
    """Each optimizer is the name of a class, and of the operator that it calls forty times."""

    def step(timeline):
        timeline.launch("aten::mm", 10, 100)
        timeline.backward()
        timeline.host(5, backward)
        for name, operator in optimizers:
            began = timeline.now
            for _ in range(40):
                timeline.launch(f"aten::{operator}", 10, 1)
            timeline.events.append(made.annotation(f"Optimizer.step#{name}.step", began, timeline.now - began))

    return [each["fix"] for each in profile_of(folder, step).summary().findings if each["kind"] == "optimizer"]


@pytest.mark.parametrize("name", sorted((WITH_FOREACH | WITHOUT_OPTIONS) & OPTIMIZERS.keys()))
def test_an_optimizer_is_listed_with_the_options_that_it_takes(name):
    listed = {"foreach": name in WITH_FOREACH, "fused": name in SAVED_BY_FUSING}
    assert listed == {option: option in inspect.signature(OPTIMIZERS[name]).parameters for option in listed}
    for option in filter(listed.get, listed):
        layer = nn.Linear(2, 2)
        layer(torch.ones(2)).sum().backward()
        OPTIMIZERS[name](layer.parameters(), lr=0.1, **{option: True}).step()


@pytest.mark.parametrize(
    ("optimizers", "expected"),
    [
        ([("Muon", "add_"), ("AdamW", "add_")], "fused=True to torch.optim.AdamW"),
        ([("AdamW", "_fused_adamw_"), ("RMSprop", "add_")], "foreach=True to torch.optim.RMSprop"),
        ([("Adam", "view_as_real")], "foreach=True to torch.optim.Adam"),
        ([("Lion", "add_")], "with the torch._foreach_* operators"),
    ],
)
@pytest.mark.slow(keep=1)
def test_each_optimizer_gets_only_an_option_of_its_own(tmp_path, optimizers, expected):
    (fix,) = fixes_for(tmp_path, *optimizers)
    assert expected in fix


def test_sparse_gradients_are_not_fused(tmp_path):
    assert fixes_for(tmp_path, ("SGD", "add_"), backward="aten::embedding_sparse_backward") == []


def test_ddps_option_is_that_of_the_recorded_version():
    assert unsynced_buffers("2.9.1+cu128") == "broadcast_buffers=False"
    assert unsynced_buffers("2.13.0+cpu") == "forward_sync_buffers=False"
    assert "forward_sync_buffers" in unsynced_buffers(None) and "broadcast_buffers" in unsynced_buffers(None)
    option = unsynced_buffers(torch.__version__).partition("=")[0]
    assert option in inspect.signature(nn.parallel.DistributedDataParallel).parameters


@pytest.mark.slow
def test_trainers_settings_exist():
    from transformers import TrainingArguments

    remedies = [LoaderOption("persistent_workers", True), Switch.PINNED_MEMORY, OptimizerOption("AdamW", "fused")]
    remedies += [Autocast("cuda", "bfloat16", True), Autocast("cuda", "float16", False)]
    remedies += [Compile(), Compile("reduce-overhead"), WorkerCount("dataloader_num_workers", 2, 0)]
    for remedy in remedies:
        named = re.findall(r"dataloader_\w+|\w+(?==)", fix_under("Trainer", remedy).partition("TrainingArguments")[0])
        assert named and set(named) <= TrainingArguments.__dataclass_fields__.keys(), remedy


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_lightning_clips_a_fused_optimizers_gradients_only_as_advised(tmp_path):
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(2, 2)

        def training_step(self, batch):
            return self.layer(torch.ones(2)).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=1, fused=True)

        def on_before_optimizer_step(self, optimizer):
            nn.utils.clip_grad_norm_(self.parameters(), 0.5)

    def distance_moved(**options):
        model, settings = Model(), {"accelerator": "cpu", "precision": "bf16-mixed", "barebones": True}
        before = nn.utils.parameters_to_vector(model.parameters())
        lightning.Trainer(max_steps=1, default_root_dir=tmp_path, **settings, **options).fit(model, [0])
        return torch.dist(nn.utils.parameters_to_vector(model.parameters()), before).item()

    assert "clip_grad_norm_ in on_before_optimizer_step" in fix_under("Lightning", OptimizerOption("SGD", "fused"))
    assert distance_moved() == pytest.approx(0.5, rel=0.001)
    with pytest.raises(RuntimeError, match="does not allow for gradient clipping"):
        distance_moved(gradient_clip_val=0.5)


@pytest.mark.slow
def test_a_class_that_only_shares_torchs_name_is_not_given_its_options(tmp_path):
    run = record(
        tmp_path,
        """
        class Adafactor(torch.optim.Optimizer):
            def step(self):
                for weight in self.param_groups[0]["params"]:
                    weight.data.mul_(1).add_(0).mul_(1)

        weights = [nn.Parameter(torch.ones(2)) for _ in range(500)]
        optimizer = Adafactor(weights, {"lr": 1})
        for step in range(60):
            weights[0].sum().backward()
            optimizer.step()
        """,
    )
    (finding,) = [each for each in run.profile.summary().findings if each["kind"] == "optimizer"]
    assert "=True" not in finding["fix"] and "torch._foreach_*" in finding["fix"]
