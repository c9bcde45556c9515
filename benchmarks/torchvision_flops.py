"""Our forward convolution and matrix work for torchvision's classifiers, against the figures that it publishes.

`_ops`, in the metadata of a model's weights, is billions of multiply-adds for one image, to three decimals. No weights
are downloaded. The exit status is 1 if a model differs by more than 1% and by more than that rounding.

It needs torchvision. The published figure is of one forward pass in eval mode, so without auxiliary heads, at the
weights' crop size. torch's `FlopCounterMode` is run too, since it is not rounded.
"""

import argparse
import re
import sys
import tempfile

import torch
from torch.utils.flop_counter import FlopCounterMode

import stepscope

ONE_OF_EACH_FAMILY = [
    *("alexnet", "densenet121", "googlenet", "inception_v3", "mnasnet1_0", "mobilenet_v2", "resnet50"),
    *("resnext50_32x4d", "wide_resnet50_2", "shufflenet_v2_x1_0", "squeezenet1_0", "vgg16"),
]
FAMILIES = tuple(re.split(r"_v\d|\d", name)[0] for name in ONE_OF_EACH_FAMILY)
TOLERANCE, ROUNDING = 0.01, 500_000


def multiply_adds(model: torch.nn.Module, image: torch.Tensor) -> int:
    with tempfile.TemporaryDirectory() as run:
        with stepscope.profile(run) as profile:
            model(image)
        query = "SELECT sum(flops) AS flops FROM costs WHERE family IN ('convolution', 'matmul')"
        return int(profile.load().sql(query).rows[0]["flops"]) // 2


def multiply_adds_by_torch(model: torch.nn.Module, image: torch.Tensor) -> int:
    """Not rounded, so it tells whose figure is off."""
    with FlopCounterMode(display=False) as counter:
        model(image)
    return counter.get_total_flops() // 2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=ONE_OF_EACH_FAMILY)
    parser.add_argument("--all", action="store_true", help="every model of the twelve families")
    arguments = parser.parse_args()
    try:
        from torchvision import models
    except ImportError:
        sys.exit("this benchmark needs torchvision")
    classifiers = models.list_models(models)
    if unknown := set(arguments.models) - set(classifiers):
        parser.error(f"torchvision has no classifier {', '.join(sorted(unknown))}")

    print(f"{'model':20} {'pixels':>6} {'stepscope':>15} {'published':>10} {'difference':>10} {'less torch':>11}")
    failed = []
    for name in [each for each in classifiers if each.startswith(FAMILIES)] if arguments.all else arguments.models:
        weights = models.get_model_weights(name).DEFAULT
        side, published = weights.transforms().crop_size[0], weights.meta["_ops"] * 1e9
        model = models.get_model(name, **({"init_weights": False} if name in ("googlenet", "inception_v3") else {}))
        image = torch.zeros(1, 3, side, side)
        with torch.no_grad():
            ours, torchs = (count(model.eval(), image) for count in (multiply_adds, multiply_adds_by_torch))
        difference = ours / published - 1
        is_rounding = abs(ours - published) <= ROUNDING
        note = "" if abs(difference) <= TOLERANCE else "rounding" if is_rounding else "DIFFERS"
        failed += [name] * (note == "DIFFERS")
        print(f"{name:20} {side:6} {ours:15,} {published / 1e9:10.3f} {difference:+10.2%} {ours - torchs:11,} {note}")
    if failed:
        sys.exit(f"more than {TOLERANCE:.0%} off: {', '.join(failed)}")


if __name__ == "__main__":
    main()
