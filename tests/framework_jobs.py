"""Tiny jobs on the real libraries, with a sleep planted in each phase, for tests and their child processes."""

import time

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

# Seconds: for a sample, a batch, a batch, an optimizer step and an evaluation.
INPUT, FORWARD, BACKWARD, OPTIMIZER, METRICS = 0.001, 0.004, 0.005, 0.006, 0.02


def plant(name, seconds):
    """The annotation says in which step and phase the sleep was counted, however slow the machine is."""
    import stepscope

    with stepscope.annotate(name):
        time.sleep(seconds)


class Tokens(Dataset):
    def __init__(self, size, name):
        self.size, self.name = size, name

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        plant(f"{self.name} input", INPUT)
        ids = torch.arange(8) + index % 5
        return {"input_ids": ids, "labels": ids}


class SlowSGD(torch.optim.SGD):
    def step(self, closure=None):
        loss = super().step(closure)
        plant("train optimizer", OPTIMIZER)
        return loss


def plant_forward(module):
    plant("train forward" if module.training else "eval forward", FORWARD)


def plant_backward(parameter):
    parameter.register_hook(lambda _: plant("train backward", BACKWARD))


def tiny_gpt():
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    sizes = {"n_layer": 1, "n_embd": 16, "n_head": 2, "vocab_size": 32, "n_positions": 64}
    return GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=None, pad_token_id=31))


def tiny_layers():
    torch.manual_seed(0)
    layers = nn.Sequential(nn.Embedding(32, 8), nn.Linear(8, 1))
    plant_backward(layers[1].weight)
    return layers


def hugging_face(folder, *callbacks, epochs=3):
    """On one rank, an epoch is 30 samples in steps of 12, 12 and 6. Evaluation is 5 samples in batches of 2."""
    from transformers import Trainer, TrainingArguments

    model = tiny_gpt()
    model.transformer.register_forward_hook(lambda module, *_: plant_forward(module))
    plant_backward(model.transformer.ln_f.weight)
    arguments = TrainingArguments(
        str(folder),
        per_device_train_batch_size=4,
        per_device_eval_batch_size=2,
        gradient_accumulation_steps=3,
        num_train_epochs=epochs,
        eval_strategy="steps",
        eval_steps=4,
        save_steps=8,  # after the window, which the first save's slow Python could fill
        logging_steps=2,
        report_to=[],
        use_cpu=True,
        disable_tqdm=True,
    )
    trainer = Trainer(
        model,
        arguments,
        train_dataset=Tokens(30, "train"),
        eval_dataset=Tokens(5, "eval"),
        compute_metrics=lambda _: plant("eval metrics", METRICS) or {},
        optimizers=(SlowSGD(model.parameters(), lr=0.1), None),
        callbacks=list(callbacks),
    )
    trainer.train()
    return trainer


def accelerated():
    """The same epochs and evaluation, twice. Returns the number of updates."""
    from accelerate import Accelerator

    accelerator, model, updates = Accelerator(gradient_accumulation_steps=3, cpu=True), tiny_layers(), 0
    model[1].register_forward_hook(lambda module, *_: plant_forward(module))
    loaders = DataLoader(Tokens(30, "train"), batch_size=4), DataLoader(Tokens(5, "eval"), batch_size=2)
    model, optimizer, training, evaluation = accelerator.prepare(model, SlowSGD(model.parameters(), lr=0.1), *loaders)
    for _ in range(2):
        model.train()
        for batch in training:
            with accelerator.accumulate(model):
                accelerator.backward(model(batch["input_ids"]).mean())
                optimizer.step()
                optimizer.zero_grad()
            updates += accelerator.sync_gradients
        model.eval()
        with torch.no_grad():
            for batch in evaluation:
                accelerator.gather_for_metrics(model(batch["input_ids"]))
    return updates


def lightning_model():
    from lightning.pytorch import LightningModule

    class Model(LightningModule):
        def __init__(self):
            super().__init__()
            self.layers = tiny_layers()

        def training_step(self, batch, _):
            plant_forward(self)  # outside any call of a module
            self.log("loss", loss := self.layers(batch["input_ids"]).mean(), batch_size=4)
            return loss

        def validation_step(self, batch, _):
            self.layers(batch["input_ids"])
            plant_forward(self)

        test_step = validation_step

        def on_validation_epoch_end(self):
            plant("eval metrics", METRICS)

        def configure_optimizers(self):
            return SlowSGD(self.parameters(), lr=0.1)

    return Model()


def lightning(folder, profiler, model=None, **options):
    """The same epochs, three times, each followed by evaluation. Two batches of it come first, as a check."""
    from lightning.pytorch import Trainer

    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = Trainer(
        default_root_dir=folder,
        accelerator="cpu",
        max_epochs=3,
        accumulate_grad_batches=3,
        profiler=profiler,
        **quiet,
        **options,
    )
    loaders = DataLoader(Tokens(30, "train"), batch_size=4), DataLoader(Tokens(5, "eval"), batch_size=2)
    trainer.fit(model or lightning_model(), *loaders)
    return trainer
