"""What is damaged for each importer, and what is then asked of it."""

import contextlib
import io
import shutil
from collections.abc import Callable
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

import stepscope
from bad_input import made_run, samples
from fuzz.damage import damage
from stepscope.contract.errors import StepscopeError
from stepscope.ingest.derive.pipeline import derive_tables
from stepscope.ingest.sources.recognition import recognise
from stepscope.output.exports.results import write_csv, write_json
from stepscope.store.parquet import slicer
from stepscope.store.schema import OWNER, TABLES

_TABLES = ("summary", "steps", "ops", "modules", "kernels", "lines", "device", "memory", "ranks", "whatif")


class Target(NamedTuple):
    sample: str  # the source, within the folder of samples
    damaged: str = ""  # a pattern for its files, if it is a folder
    options: tuple[dict[str, Any], ...] = ({},)  # of `load`, to choose from


_MOMENTS = ({}, {}, {"stall": made_run.STALLED}, {"trigger": made_run.TRIGGER})
TARGETS = {
    **{kind: Target(name) for kind, (name, _) in samples.SAMPLES.items() if kind not in ("gzip", "ranks", "run")},
    "ranks": Target("traces", "*.json"),
    "graphs": Target("graphs", "*.json"),
    "run-manifest": Target("run", "*.json"),
    "run-log": Target("run", "processes/*/watch.jsonl", _MOMENTS),
    "run-files": Target("run", "processes/**/*.*", _MOMENTS),
}


def write_samples(folder: Path) -> None:
    for kind in samples.SAMPLES:
        samples.sample(kind, folder)
    samples.graphs(folder / "graphs")


class Case:
    """Its name, such as `kineto-0-17`, decides all of it."""

    def __init__(self, name: str, target: Target, originals: Path, folder: Path) -> None:
        random, original = Random(name), originals / target.sample
        self.folder, self.source = folder, folder / original.name
        folder.mkdir()
        (shutil.copytree if original.is_dir() else shutil.copyfile)(original, self.source)
        damage(random.choice(sorted(self.source.glob(target.damaged))) if target.damaged else self.source, random)
        self.options = dict(random.choice(target.options))
        if target.sample == "graphs":
            self.options["graph_capture"] = self.source / "capture.json"

    def derive(self) -> None:
        """Many times quicker than `ask_everything`, since nothing is stored or queried."""
        source = recognise(self.source, self.options.get("graph_capture"))
        for part in source.parts:
            for recording in source.read(part, None):
                for name, columns in derive_tables(recording):
                    for column in TABLES[name].columns[len(OWNER) :]:
                        slicer(columns[column.name], column)(slice(None))

    def ask_everything(self) -> None:
        profile = stepscope.load(self.source, **self.options)
        questions: list[Callable[[], stepscope.Result]] = [
            *(getattr(profile, name) for name in _TABLES),
            lambda: profile.ops(by_shape=True),
            lambda: profile.kernels(by_launch=True),
            *(lambda by=by: profile.memory(by=by) for by in ("block", "operator", "annotation", "time")),
            lambda: profile.whatif(remove="phase=input", speedup="kernel=all:2"),
            lambda: profile.diff(profile),
            lambda: profile.report(self.folder / "report.html"),
            lambda: profile.export(self.folder / "perfetto.json"),
            lambda: profile.export(self.folder / "speedscope.json"),
        ]
        for ask in questions:
            with contextlib.suppress(StepscopeError):
                result = ask()
                str(result)
                write_json(io.StringIO(), result)
                write_csv(io.StringIO(), result)
