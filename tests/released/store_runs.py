"""Records the programs here in today's format, once for each format version: python tests/released/store_runs.py"""

import gzip
import re
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from stepscope.contract.layout import FORMAT_VERSION
from stepscope.ingest.building import store_tables

HERE = Path(__file__).resolve().parent
COMMANDS = {
    "two_ranks": "-m stepscope run -o run --no-report --flight-recorder --flight-megabytes 0.05 "
    "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2",
    "in_python": "",
}


def neutral(content, folder):
    """Without this machine's name and paths."""
    places = {sys.prefix: "/env", sys.base_prefix: "/python", HERE.parent.parent: "/project", folder: "/job"}
    places[Path.home()] = "/home"
    for own, replacement in places.items():
        content = content.replace(str(own).encode(), replacement.encode())
    return re.sub(rb"\b%b\b" % re.escape(socket.gethostname()).encode(), b"host", content)


def store(program, stored, folder):
    shutil.copy(HERE / f"{program}.py", folder)
    subprocess.run([sys.executable, *COMMANDS[program].split(), f"{program}.py"], cwd=folder, timeout=300)
    shutil.rmtree(folder / "run" / "tables", ignore_errors=True)
    for file in filter(Path.is_file, (folder / "run").rglob("*")):
        copy = stored / neutral(bytes(file.relative_to(folder / "run")), folder).decode()
        copy.parent.mkdir(parents=True, exist_ok=True)
        content = file.read_bytes()
        if file.suffix == ".gz":
            content = gzip.compress(neutral(gzip.decompress(content), folder))
        copy.write_bytes(content if file.suffix in (".gz", ".bin") else neutral(content, folder))


if __name__ == "__main__":
    stored = HERE / f"format-{FORMAT_VERSION}"
    stored.mkdir()  # never over a released one
    for program in COMMANDS:
        with tempfile.TemporaryDirectory() as folder:
            store(program, stored / program, Path(folder))
    store_tables(stored / "two_ranks")
