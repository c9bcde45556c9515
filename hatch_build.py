"""Builds the trace scanner as the package is installed. The compiler comes from PyPI, so the machine needs none."""

import os
import platform
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

SOURCE = Path("src/stepscope/ingest/formats/kineto/scanner.c")
LIBRARY = SOURCE.with_name("libscanner.so")
# Without a target, zig would use every instruction of this processor, and the wheel could crash on another.
_FLAGS = ["-O2", "-std=c11", "-Wall", "-shared", "-fPIC", "-s", "-ffreestanding", "-nostdlib", "-mcpu=baseline"]


class ScannerHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        machine, library = platform.machine(), Path(self.root, LIBRARY)
        # It is moved into place, since a running program may have the old one loaded.
        with tempfile.TemporaryDirectory(dir=self.root, prefix=".building-") as scratch:
            built = Path(scratch, library.name)
            subprocess.run(
                [sys.executable, "-m", "ziglang", "cc", *_FLAGS, Path(self.root, SOURCE), "-o", built],
                env=os.environ | {"ZIG_GLOBAL_CACHE_DIR": scratch, "ZIG_LOCAL_CACHE_DIR": scratch},
                check=True,
            )
            built.replace(library)
        build_data["artifacts"].append(f"/{LIBRARY}")
        build_data["pure_python"] = False
        # It uses neither Python's interface nor a C library, so one wheel serves all their versions.
        on_linux = f"py3-none-manylinux2014_{machine}.musllinux_1_1_{machine}"
        build_data |= {"tag": on_linux} if sys.platform == "linux" else {"infer_tag": True}
