"""Starts recording in every interpreter of the job, which finds this file through PYTHONPATH whatever its version."""

import os
import sys


def _load_stepscope(folder: str) -> None:
    """Load the package by location, since the job's environment need not have it, and sys.path must not change."""
    from importlib import util

    spec = util.spec_from_file_location("stepscope", os.path.join(folder, "__init__.py"))
    assert spec and spec.loader
    sys.modules["stepscope"] = module = util.module_from_spec(spec)
    spec.loader.exec_module(module)


def _start() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    if sys.version_info >= (3, 11):  # noqa: UP036
        try:
            _load_stepscope(os.path.dirname(os.path.dirname(here)))
            from stepscope.capture.runtime import start

            start()
        except Exception as error:
            sys.stderr.write("stepscope: this process is not recorded: " + repr(error) + "\n")


_start()
# Step aside for the user's own sitecustomize. If there is none, site ignores the ImportError as it always does.
del sys.modules["sitecustomize"]
__import__("sitecustomize")
