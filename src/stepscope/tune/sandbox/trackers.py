"""Puts experiment trackers offline, so that a trial is not logged as one of the user's runs.

TensorBoard, Aim and the local modes of the others write only files, which the sandbox contains.
"""

from __future__ import annotations

import os

_OFFLINE = {
    "WANDB_MODE": "offline",
    "COMET_START_ONLINE": "0",
    "NEPTUNE_MODE": "offline",
    "CLEARML_OFFLINE_MODE": "1",
    "SWANLAB_MODE": "offline",
    "DVC_STUDIO_OFFLINE": "true",
    "DVC_NO_ANALYTICS": "true",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}
# Each names a server, or something on one, and has no offline value.
_REMOTE = ("TRACKIO_SPACE_ID", "TRACKIO_SERVER_URL", "TRACKIO_DATASET_ID", "TRACKIO_BUCKET_ID", "TRACKIO_WEBHOOK_URL")
_LOCAL_STORES = ("/", ".", "file:", "sqlite:")


def offline_environment() -> dict[str, str]:
    """Return the variables to add to a trial's environment. Downloads of models and datasets still work with them."""
    # A tracker that is switched off stays so, since it would cost time that the real program does not spend.
    variables = {name: value for name, value in _OFFLINE.items() if os.environ.get(name) not in ("disabled", "debug")}
    variables |= {name: "" for name in _REMOTE if name in os.environ}
    for name in ("MLFLOW_TRACKING_URI", "MLFLOW_REGISTRY_URI"):
        if not (os.environ.get(name) or ".").startswith(_LOCAL_STORES):
            variables |= {name: "./mlruns", "MLFLOW_ALLOW_FILE_STORE": "true", "MLFLOW_RUN_ID": ""}
    return variables
