"""Trains a Lightning model that predicts loan defaults from a table of applications.

https://github.com/WorldCereal/presto-worldcereal/pull/9
"""

import lightning as L
import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from sklearn.preprocessing import StandardScaler
from stopwatch import FIXED, tick
from torch import nn
from torch.utils.data import DataLoader, Dataset

NUMERIC = ["income", "amount", "age", "tenure", "utilisation", *(f"balance_{month}" for month in range(12))]
REGIONS = ["north", "south", "east", "west", "islands"]
BATCH_SIZE = 80
STEPS = 48


def load_applications(count):
    rng = np.random.default_rng(12)
    frame = pd.DataFrame(rng.lognormal(3, 0.6, (count, len(NUMERIC))), columns=NUMERIC)
    frame["region"] = rng.choice(REGIONS, count)
    frame["defaulted"] = (frame["amount"] / frame["income"] * rng.random(count) > 1).astype(int)
    frame[NUMERIC] = StandardScaler().fit_transform(frame[NUMERIC])
    frame["region_code"] = frame["region"].astype("category").cat.codes
    return frame


class Applications(Dataset):
    def __init__(self, frame):
        self.frame = frame
        if FIXED:
            self.numbers = np.ascontiguousarray(frame[NUMERIC].to_numpy(np.float32))
            self.regions = frame["region_code"].tolist()
            self.targets = frame["defaulted"].tolist()

    def __len__(self):
        return len(self.frame)

    def __getitem__(self, index):
        if FIXED:
            return self.numbers[index], self.regions[index], self.targets[index]
        row = self.frame.iloc[index]  # planted: pandas_rows
        numbers = row[NUMERIC].to_numpy(np.float32)  # planted: pandas_rows
        return numbers, int(row["region_code"]), int(row["defaulted"])  # planted: pandas_rows


class DefaultRisk(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.region = nn.Embedding(len(REGIONS), 4)
        self.net = nn.Sequential(
            nn.Linear(len(NUMERIC) + 4, 512),
            nn.SiLU(),
            nn.Linear(512, 512),
            nn.SiLU(),
            nn.Linear(512, 1),
        )

    def training_step(self, batch, batch_index):
        numbers, regions, targets = batch
        logits = self.net(torch.cat([numbers, self.region(regions)], dim=1)).squeeze(1)
        loss = F.binary_cross_entropy_with_logits(logits, targets.float())
        self.log("loss", loss, on_step=False, on_epoch=True)
        return loss

    def on_train_batch_end(self, outputs, batch, batch_index):
        tick()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-3, fused=True)


def main():
    torch.set_num_threads(1)
    torch.manual_seed(12)
    loader = DataLoader(Applications(load_applications(STEPS * BATCH_SIZE)), batch_size=BATCH_SIZE, shuffle=True)
    trainer = L.Trainer(
        accelerator="cpu",
        max_epochs=1,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(DefaultRisk(), loader)
    print(f"loss {trainer.callback_metrics['loss']:.4f}")


if __name__ == "__main__":
    main()
