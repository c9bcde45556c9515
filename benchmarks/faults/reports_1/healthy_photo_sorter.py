"""Sorts uploaded JPEG thumbnails into albums with a ResNet."""

import io
import itertools
from collections import defaultdict

import numpy as np
import torch
from PIL import Image
from stopwatch import tick
from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_eval
from torchvision.models import resnet18

ALBUMS = ["people", "pets", "food", "receipts", "landscapes", "screenshots"]
SIZE = 80
BATCH_SIZE = 8
STEPS = 52


def receive_uploads(count):
    rng = np.random.default_rng(23)
    uploads = []
    for number in range(count):
        blobs = Image.fromarray(rng.integers(0, 256, (8, 8, 3), np.uint8))
        buffer = io.BytesIO()
        blobs.resize((SIZE, SIZE), Image.Resampling.BICUBIC).save(buffer, "JPEG", quality=85)
        uploads.append((f"IMG_{number:04}.jpg", buffer.getvalue()))
    return uploads


def load_model():
    model = resnet18(weights=None, num_classes=len(ALBUMS)).eval()
    for module in list(model.modules()):
        children = list(module.named_children())
        for (conv_name, conv), (norm_name, norm) in itertools.pairwise(children):
            if isinstance(conv, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d):
                setattr(module, conv_name, fuse_conv_bn_eval(conv, norm))
                setattr(module, norm_name, nn.Identity())
    return model.to(memory_format=torch.channels_last)


def to_pixels(files):
    arrays = [np.asarray(Image.open(io.BytesIO(data)).convert("RGB")) for data in files]
    pixels = torch.from_numpy(np.stack(arrays)).permute(0, 3, 1, 2).float()
    mean = torch.tensor([123.7, 116.3, 103.5]).view(1, 3, 1, 1)
    return (pixels - mean) / 57.6


def main():
    torch.set_num_threads(1)
    torch.manual_seed(23)
    uploads = receive_uploads(STEPS * BATCH_SIZE)
    model = load_model()
    albums = defaultdict(list)
    with torch.inference_mode():
        for start in range(0, len(uploads), BATCH_SIZE):
            names, files = zip(*uploads[start : start + BATCH_SIZE], strict=True)
            for name, album in zip(names, model(to_pixels(files)).argmax(1).tolist(), strict=True):
                albums[ALBUMS[album]].append(name)
            tick()
    print({album: len(names) for album, names in albums.items()})


if __name__ == "__main__":
    main()
