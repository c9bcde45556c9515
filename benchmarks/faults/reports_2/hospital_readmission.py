"""Fits a Lightning model that predicts readmission from a table of hospital stays.

https://github.com/WorldCereal/presto-worldcereal/pull/9
"""

import lightning as L
import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from stopwatch import FIXED, tick
from torch import nn
from torch.utils.data import DataLoader, Dataset

LABS = [f"lab_{i}" for i in range(24)]
WARDS = ["cardiology", "surgery", "oncology", "neurology", "general"]
BATCH_SIZE = 96


def load_stays(count):
    rng = np.random.default_rng(12)
    frame = pd.DataFrame(rng.standard_normal((count, len(LABS)), dtype=np.float32), columns=LABS)
    frame["ward"] = rng.choice(WARDS, count)
    frame["ward_id"] = frame["ward"].map({ward: i for i, ward in enumerate(WARDS)})
    frame["readmitted"] = (frame["lab_0"] - frame["lab_3"] + rng.standard_normal(count) > 1).astype(np.float32)
    return frame


class StayDataset(Dataset):
    def __init__(self, frame):
        self.frame = frame.reset_index(drop=True)
        if FIXED:
            self.labs = np.array(frame[LABS], dtype=np.float32, order="C")
            self.wards = frame["ward_id"].to_numpy()
            self.outcomes = frame["readmitted"].to_numpy()

    def __len__(self):
        return len(self.frame)

    def __getitem__(self, index):
        if FIXED:
            return self.labs[index], self.wards[index], self.outcomes[index]
        row = self.frame.iloc[index]  # planted: pandas_rows
        labs = row[LABS].to_numpy(dtype=np.float32)  # planted: pandas_rows
        return labs, row["ward_id"], row["readmitted"]  # planted: pandas_rows


class ReadmissionModel(L.LightningModule):
    def __init__(self, width=384):
        super().__init__()
        self.ward = nn.Embedding(len(WARDS), 8)
        self.mlp = nn.Sequential(
            nn.Linear(len(LABS) + 8, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 1)
        )

    def forward(self, labs, wards):
        return self.mlp(torch.cat([labs, self.ward(wards)], 1)).squeeze(1)

    def training_step(self, batch, batch_idx):
        labs, wards, outcomes = batch
        return F.binary_cross_entropy_with_logits(self(labs, wards), outcomes)

    def on_train_batch_end(self, outputs, batch, batch_idx):
        tick()

    def validation_step(self, batch, batch_idx):
        labs, wards, outcomes = batch
        self.log("val_acc", ((self(labs, wards) > 0) == outcomes.bool()).float().mean(), batch_size=len(labs))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-3, fused=True)


def main():
    torch.set_num_threads(1)
    torch.manual_seed(12)
    stays = load_stays(17 * BATCH_SIZE)
    train = DataLoader(StayDataset(stays[:-BATCH_SIZE]), BATCH_SIZE, shuffle=True)
    valid = DataLoader(StayDataset(stays[-BATCH_SIZE:]), BATCH_SIZE)
    trainer = L.Trainer(
        max_epochs=3,
        accelerator="cpu",
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        num_sanity_val_steps=0,
    )
    trainer.fit(ReadmissionModel(), train, valid)
    print(f"validation accuracy {trainer.callback_metrics['val_acc']:.3f}")


if __name__ == "__main__":
    main()
