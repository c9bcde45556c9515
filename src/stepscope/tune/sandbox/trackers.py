"""Puts experiment trackers offline, so that a trial is not logged as one of the user's runs."""

from __future__ import annotations


def offline_environment() -> dict[str, str]:
    """Return the variables to add to a trial's environment. Downloads still work with them."""
    return {
        "WANDB_MODE": "offline",
        "MLFLOW_TRACKING_URI": "file:mlruns-trial",
        "COMET_START_ONLINE": "0",
        "NEPTUNE_MODE": "offline",
        "CLEARML_OFFLINE_MODE": "1",
        "SWANLAB_MODE": "offline",
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }
