"""Names the species in camera-trap pictures with zero-shot CLIP.

https://github.com/Imageomics/pybioclip/issues/15
"""

from collections import Counter

import torch
import torch.nn.functional as F
from stopwatch import FIXED, tick
from transformers import CLIPConfig, CLIPModel

SPECIES = [f"{kind}{i}" for kind in ("deer", "fox", "owl", "hare") for i in range(5)]
TEMPLATES = ["a camera trap photo of a {}", "a night time picture of a {}", "a blurry close shot of a {}"]
BATCH_SIZE = 12
STEPS = 60


class SpeciesTagger:
    def __init__(self, species):
        self.species = species
        prompts = [template.format(name).split() for name in species for template in TEMPLATES]
        vocab = {word: i for i, word in enumerate(sorted({word for prompt in prompts for word in prompt}))}
        start, end = len(vocab), len(vocab) + 1
        self.prompt_ids = torch.tensor([[start, *(vocab[word] for word in prompt), end] for prompt in prompts])
        tower = {"hidden_size": 160, "intermediate_size": 640, "num_hidden_layers": 4, "num_attention_heads": 4}
        special = {"bos_token_id": start, "eos_token_id": end, "pad_token_id": end}
        config = CLIPConfig(
            text_config={**tower, **special, "vocab_size": end + 1, "max_position_embeddings": 16},
            vision_config={**tower, "image_size": 96, "patch_size": 16},
            projection_dim=128,
        )
        self.clip = CLIPModel(config).eval()
        self.saved = self.class_vectors() if FIXED else None

    @torch.no_grad()
    def class_vectors(self):
        pooled = self.clip.text_model(input_ids=self.prompt_ids).pooler_output  # planted: rebuilt_constant
        vectors = F.normalize(self.clip.text_projection(pooled), dim=-1)  # planted: rebuilt_constant
        return F.normalize(vectors.view(len(self.species), len(TEMPLATES), -1).mean(1), dim=-1)

    @torch.no_grad()
    def image_vectors(self, pictures):
        pixels = (pictures.float() / 255 - 0.45) / 0.27
        pooled = self.clip.vision_model(pixel_values=pixels).pooler_output
        return F.normalize(self.clip.visual_projection(pooled), dim=-1)

    def tag(self, pictures):
        classes = self.saved if FIXED else self.class_vectors()  # planted: rebuilt_constant
        similarity = self.image_vectors(pictures) @ classes.T
        return [self.species[i] for i in similarity.argmax(1).tolist()]


def memory_card():
    for _ in range(STEPS):
        yield torch.randint(0, 256, (BATCH_SIZE, 3, 96, 96), dtype=torch.uint8)


def main():
    torch.set_num_threads(1)
    torch.manual_seed(4)
    tagger = SpeciesTagger(SPECIES)
    sightings = Counter()
    for pictures in memory_card():
        sightings.update(tagger.tag(pictures))
        tick()
    print(sightings.most_common(3))


if __name__ == "__main__":
    main()
