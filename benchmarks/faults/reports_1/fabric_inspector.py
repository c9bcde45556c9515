"""Flags flawed fabric swatches by how far their mid-level ResNet features lie from those of good cloth."""

import torch
import torch.nn.functional as F
from stopwatch import FIXED, tick
from torchvision.models import resnet18
from torchvision.models.feature_extraction import create_feature_extractor

LAYERS = ["layer1", "layer2"]
SIZE = 96
BATCH_SIZE = 6
STEPS = 50


class Inspector:
    def __init__(self):
        self.net = resnet18(weights=None).eval().to(memory_format=torch.channels_last)
        self.maps = {}
        if FIXED:
            self.net = create_feature_extractor(self.net, LAYERS)
        else:
            for name in LAYERS:
                getattr(self.net, name).register_forward_hook(self.keeper(name))

    def keeper(self, name):
        def keep(module, inputs, output):
            self.maps[name] = output

        return keep

    @torch.inference_mode()
    def describe(self, swatches):
        if FIXED:
            self.maps = self.net(swatches)
        else:
            self.net(swatches)  # planted: unread_result
        fine, coarse = (self.maps[name] for name in LAYERS)
        return torch.cat([F.avg_pool2d(fine, 2), coarse], dim=1)

    def calibrate(self, swatches):
        features = self.describe(swatches)
        self.mean = features.mean((0, 2, 3), keepdim=True)
        self.spread = features.std((0, 2, 3), keepdim=True) + 1e-3

    def score(self, swatches):
        distance = ((self.describe(swatches) - self.mean) / self.spread).square().mean(1)
        return distance.amax((1, 2))


def photograph(count, flaw_rate):
    threads = torch.arange(SIZE) * 0.8 + 6.28 * torch.rand(count, 1)
    weave = threads.sin()[:, :, None] * threads.cos()[:, None, :]
    swatches = weave[..., None] + 0.3 * torch.rand(count, SIZE, SIZE, 3)
    flawed = torch.rand(count) < flaw_rate
    row = int(torch.randint(SIZE - 6, ()))
    swatches[flawed, row : row + 6] += 2.0
    return swatches.permute(0, 3, 1, 2), flawed


def main():
    torch.set_num_threads(1)
    torch.manual_seed(7)
    inspector = Inspector()
    inspector.calibrate(photograph(12, 0.0)[0])
    limit = 1.2 * inspector.score(photograph(12, 0.0)[0]).max()
    right = 0
    for _ in range(STEPS):
        swatches, flawed = photograph(BATCH_SIZE, 0.15)
        right += int(((inspector.score(swatches) > limit) == flawed).sum())
        tick()
    print(f"{right} of {STEPS * BATCH_SIZE} swatches judged rightly")


if __name__ == "__main__":
    main()
