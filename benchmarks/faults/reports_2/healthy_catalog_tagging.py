"""Labels a folder of product thumbnails with a ResNet and tabulates the predictions."""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from PIL import Image
from stopwatch import tick
from torch.nn.utils import fuse_conv_bn_eval
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms
from torchvision.models import resnet18
from torchvision.models.resnet import BasicBlock

CATEGORIES = ["shoes", "bags", "shirts", "hats", "watches", "jackets"]


def export_catalog(folder, count, size):
    rng = np.random.default_rng(21)
    records = []
    for sku in range(count):
        path = folder / f"{sku:05d}.jpg"
        Image.fromarray(rng.integers(256, size=(8, 8, 3), dtype=np.uint8)).resize((size, size)).save(path)
        records.append({"sku": sku, "path": str(path)})
    return pd.DataFrame(records)


class Thumbnails(Dataset):
    def __init__(self, catalog):
        self.paths = catalog["path"].tolist()
        self.transform = transforms.PILToTensor()

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        with Image.open(self.paths[index]) as image:
            return self.transform(image.convert("RGB"))


def load_classifier():
    net = resnet18(num_classes=len(CATEGORIES)).eval()
    net.conv1, net.bn1 = fuse_conv_bn_eval(net.conv1, net.bn1), torch.nn.Identity()
    for block in [module for module in net.modules() if isinstance(module, BasicBlock)]:
        block.conv1, block.bn1 = fuse_conv_bn_eval(block.conv1, block.bn1), torch.nn.Identity()
        block.conv2, block.bn2 = fuse_conv_bn_eval(block.conv2, block.bn2), torch.nn.Identity()
    return net.to(memory_format=torch.channels_last)


@torch.inference_mode()
def predict(net, loader):
    probabilities = torch.empty(0, len(CATEGORIES))
    for images in loader:
        images = (images / 127.5 - 1).contiguous(memory_format=torch.channels_last)
        probabilities = torch.cat([probabilities, net(images).softmax(1)])
        tick()
    return probabilities


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--products", type=int, default=704)
    parser.add_argument("--size", type=int, default=64)
    parser.add_argument("--batch-size", type=int, default=16)
    args, _ = parser.parse_known_args()
    torch.set_num_threads(1)
    torch.manual_seed(21)
    with tempfile.TemporaryDirectory() as root:
        catalog = export_catalog(Path(root), args.products, args.size)
        confidence, label = predict(load_classifier(), DataLoader(Thumbnails(catalog), args.batch_size)).max(1)
    catalog["category"] = [CATEGORIES[i] for i in label.tolist()]
    catalog["confidence"] = confidence.numpy()
    print(catalog.groupby("category")["confidence"].agg(["count", "mean"]))


if __name__ == "__main__":
    main()
