"""Fine-tunes DistilBERT with Trainer on sentences of Python's manual, and saves a checkpoint every fifth step."""

import pydoc_data.topics
import re
import tempfile

from stopwatch import FIXED, tick
from transformers import AutoModelForSequenceClassification, AutoTokenizer, Trainer, TrainerCallback, TrainingArguments

NAME = "distilbert/distilbert-base-uncased"


class Stopwatch(TrainerCallback):
    def on_step_end(self, *_, **__):
        tick()


tokenizer = AutoTokenizer.from_pretrained(NAME)
manual = " ".join(pydoc_data.topics.topics.values())
sentences = [each for each in re.split(r"(?<=\.)\s+", manual) if 20 < len(each) < 120][:300]
samples = [
    {**tokenizer(each, padding="max_length", truncation=True, max_length=32), "labels": int("class" in each)}
    for each in sentences
]
model = AutoModelForSequenceClassification.from_pretrained(NAME, num_labels=2)
with tempfile.TemporaryDirectory() as folder:
    settings = TrainingArguments(folder, max_steps=26, save_steps=500 if FIXED else 5, save_total_limit=1, report_to=[])
    Trainer(model, settings, train_dataset=samples, callbacks=[Stopwatch()]).train()  # planted: io
