"""Trains a Lightning transformer that labels the secondary structure of each residue in protein crops."""

import gc

import lightning as L
import torch
import torch.nn.functional as F
from stopwatch import tick
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

ACIDS = 20
CROP = 64
WIDTH = 160
BATCH_SIZE = 9
EPOCHS = 3
BATCHES = 18


class StructureTagger(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.acid = nn.Embedding(ACIDS, WIDTH)
        self.position = nn.Parameter(0.02 * torch.randn(CROP, WIDTH))
        layer = nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, dropout=0.0, batch_first=True, norm_first=True)
        self.encoder = nn.TransformerEncoder(layer, 3, nn.LayerNorm(WIDTH), enable_nested_tensor=False)
        self.structure = nn.Linear(WIDTH, 3)
        self.losses = []

    def training_step(self, batch, batch_index):
        residues, labels = batch
        logits = self.structure(self.encoder(self.acid(residues) + self.position))
        loss = F.cross_entropy(logits.flatten(0, 1), labels.flatten())
        self.log("accuracy", (logits.argmax(-1) == labels).float().mean(), on_step=True, on_epoch=True)
        self.losses.append(loss.item())
        return loss

    def on_train_batch_end(self, outputs, batch, batch_index):
        tick()

    def on_train_epoch_end(self):
        gc.collect(0)
        print(f"epoch {self.current_epoch}: mean loss so far {sum(self.losses) / len(self.losses):.3f}")

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=5e-4, fused=True)


def load_crops(count):
    residues = torch.randint(ACIDS, (count, CROP))
    tendency = torch.randn(ACIDS, 3)[residues]
    return TensorDataset(residues, (tendency + tendency.roll(1, 1) + tendency.roll(-1, 1)).argmax(-1))


def main():
    torch.set_num_threads(1)
    torch.manual_seed(22)
    loader = DataLoader(load_crops(BATCHES * BATCH_SIZE), batch_size=BATCH_SIZE, shuffle=True, num_workers=0)
    trainer = L.Trainer(
        accelerator="cpu",
        max_epochs=EPOCHS,
        detect_anomaly=False,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(StructureTagger(), loader)


if __name__ == "__main__":
    main()
