"""Trains ResNet-18 on an ImageFolder of two-megapixel JPEGs, which are decoded anew in each epoch."""

import tempfile
from pathlib import Path

import torch
from PIL import Image
from stopwatch import FIXED, tick
from torchvision import datasets, models, transforms

torch.manual_seed(0)
with tempfile.TemporaryDirectory() as folder:
    for number in range(128):
        photo = transforms.functional.to_pil_image(torch.rand(3, 96, 128)).resize((1600, 1200), Image.BICUBIC)
        Path(folder, f"class-{number % 4}").mkdir(exist_ok=True)
        photo.resize((160, 120) if FIXED else photo.size).save(Path(folder, f"class-{number % 4}", f"{number}.jpg"))

    changes = [transforms.RandomResizedCrop(96), transforms.RandomHorizontalFlip(), transforms.ToTensor()]
    loader = torch.utils.data.DataLoader(datasets.ImageFolder(folder, transforms.Compose(changes)), 16, shuffle=True)
    model = models.resnet18(num_classes=4)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    for _ in range(4):
        for images, labels in loader:  # planted: input_wait
            loss = torch.nn.functional.cross_entropy(model(images), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            tick()
