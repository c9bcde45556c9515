"""How much of a training step's time do the formulas explain, and do they agree with torch's own counter?

It needs torchvision and transformers. The models are built from their configurations, with random weights.

Coverage is the share of operators' self time, in one recorded step, for which the figure is known.
"""

import argparse
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
import torchvision
import transformers
from torch.utils.flop_counter import FlopCounterMode

import stepscope

Workload = tuple[torch.nn.Module, Callable[[], torch.Tensor]]


def resnet50(device: str, batch: int) -> Workload:
    model = torchvision.models.resnet50().to(device)
    images, labels = torch.randn(batch, 3, 224, 224, device=device), torch.randint(1000, (batch,), device=device)
    return model, lambda: torch.nn.functional.cross_entropy(model(images), labels)


def language_model(model: torch.nn.Module, device: str, batch: int) -> Workload:
    tokens = torch.randint(1000, (batch, 128), device=device)
    return model.to(device), lambda: model(tokens, labels=tokens).loss


WORKLOADS: dict[str, Callable[[str, int], Workload]] = {
    "ResNet-50": resnet50,
    "BERT": lambda *where: language_model(transformers.BertForMaskedLM(transformers.BertConfig()), *where),
    "GPT-2": lambda *where: language_model(transformers.GPT2LMHeadModel(transformers.GPT2Config()), *where),
}


def measure(workload: Workload, folder: Path, fused: bool) -> str:
    model, loss = workload
    optimizer = torch.optim.AdamW(model.parameters(), fused=fused or None)
    with stepscope.profile(folder, schedule=stepscope.cycle(wait=2, active=1, repeat=1)) as profile:
        for _ in range(3):
            optimizer.zero_grad()
            loss().backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            profile.step()
    with FlopCounterMode(display=False) as counter:
        loss().backward()
    loaded = profile.load()
    ops, ours = loaded.ops(), loaded.summary().matrix_flops_per_step
    figures = f"{ops.flops_coverage:8.1%}{ops.bytes_coverage:8.1%}"
    return f"{figures}{ours / 1e9:14.2f}{counter.get_total_flops() / 1e9:17.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--fused", action="store_true", help="fused AdamW")
    options = parser.parse_args()
    print(f"{'':10}{'FLOPs':>8}{'bytes':>8}{'matrix GFLOP':>14}{'FlopCounterMode':>17}")
    for name, build in WORKLOADS.items():
        with tempfile.TemporaryDirectory() as scratch:
            print(f"{name:10}{measure(build(options.device, options.batch), Path(scratch, 'run'), options.fused)}")


if __name__ == "__main__":
    main()
