"""Measures the zero-shot accuracy of a CLIP model on camera-trap pictures, with an ensemble of prompts.

https://github.com/bethgelab/model-vs-human/pull/7
"""

import argparse

import torch
import torch.nn.functional as F
from stopwatch import FIXED, tick
from transformers import CLIPConfig, CLIPModel

TEMPLATES = ["a photo of a {}", "a night picture of a {}", "a blurry photo of a {}", "a {} in the woods"]
SPECIES = [
    f"{kind} {animal}"
    for kind in ("red", "grey", "young", "spotted")
    for animal in ("fox", "deer", "owl", "hare", "lynx", "boar")
]
VOCAB = {word: i + 4 for i, word in enumerate(sorted(set(" ".join(TEMPLATES + SPECIES).split())))}
PAD, BOS, EOS = 0, 1, 3


def tokenize(texts):
    rows = [torch.tensor([BOS, *(VOCAB[word] for word in text.split()), EOS]) for text in texts]
    return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=PAD)


def load_model():
    tower = {"hidden_size": 160, "intermediate_size": 640, "num_hidden_layers": 3, "num_attention_heads": 4}
    text = {**tower, "vocab_size": len(VOCAB) + 4, "pad_token_id": PAD, "bos_token_id": BOS, "eos_token_id": EOS}
    vision = {**tower, "image_size": 96, "patch_size": 16}
    return CLIPModel(CLIPConfig(text_config=text, vision_config=vision, projection_dim=128)).eval()


class ZeroShotClassifier(torch.nn.Module):
    def __init__(self, clip, classnames):
        super().__init__()
        self.clip = clip
        self.num_classes = len(classnames)
        self.prompts = tokenize([template.format(name) for name in classnames for template in TEMPLATES])
        self.weights = self.class_weights() if FIXED else None

    @torch.no_grad()
    def class_weights(self):
        pooled = self.clip.text_model(input_ids=self.prompts).pooler_output  # planted: rebuilt_constant
        features = F.normalize(self.clip.text_projection(pooled), dim=-1)  # planted: rebuilt_constant
        return F.normalize(features.view(self.num_classes, len(TEMPLATES), -1).mean(1), dim=-1)

    def forward(self, images):
        pooled = self.clip.vision_model(pixel_values=images).pooler_output
        features = F.normalize(self.clip.visual_projection(pooled), dim=-1)
        weights = self.weights if FIXED else self.class_weights()  # planted: rebuilt_constant
        return 100.0 * features @ weights.T


def accuracy(logits, labels, topk=(1, 5)):
    hits = logits.topk(max(topk), dim=1).indices == labels[:, None]
    return [hits[:, :k].sum().item() for k in topk]


@torch.no_grad()
def run(classifier, images, labels, batch_size):
    top1 = top5 = 0
    for batch, target in zip(images.split(batch_size), labels.split(batch_size), strict=True):
        hits1, hits5 = accuracy(classifier(batch / 127.5 - 1), target)
        top1 += hits1
        top5 += hits5
        tick()
    return top1 / len(labels), top5 / len(labels)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--num-images", type=int, default=896)
    args, _ = parser.parse_known_args()
    torch.set_num_threads(1)
    torch.manual_seed(4)
    pictures = torch.randint(256, (args.num_images, 3, 96, 96), dtype=torch.uint8)
    species = torch.randint(len(SPECIES), (args.num_images,))
    acc1, acc5 = run(ZeroShotClassifier(load_model(), SPECIES), pictures, species, args.batch_size)
    print(f"top-1 {acc1:.3f} top-5 {acc5:.3f}")
