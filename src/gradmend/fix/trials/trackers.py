"""Keeps a trial from reporting to experiment trackers, or from uploading its half-trained model."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

from gradmend.diagnose.hooks import Hooks
from gradmend.diagnose.session import StepsDone

_SETTINGS = {
    "CLEARML_OFFLINE_MODE": "1",
    "COMET_START_ONLINE": "0",
    "COMET_AUTO_LOG_DISABLE": "1",
    "NEPTUNE_MODE": "debug",
    "WANDB_MODE": "disabled",
}
_MLFLOW = "mlflow.tracking._tracking_service.utils"


def _forcing(**forced: object) -> Callable[..., Any]:
    return lambda original, *args, **kwargs: original(*args, **{**kwargs, **forced})


def _end_trial(*_: object, **__: object) -> None:
    raise StepsDone


# A script's own arguments count for more than the environment.
_HOOKS: dict[str, Callable[..., Any]] = {
    "wandb:init": _forcing(mode="disabled"),
    "neptune:Run.__init__": _forcing(mode="debug"),
    "comet_ml:start": _forcing(online=False),
    "comet_ml:Experiment.__init__": _forcing(disabled=True),
    # Without an address, MLflow writes to the working folder.
    f"{_MLFLOW}:set_tracking_uri": lambda original, *_, **__: None,
    f"{_MLFLOW}:_resolve_tracking_uri": lambda original, *_, **__: original(),
    "huggingface_hub.hf_api:HfApi.create_commit": _end_trial,
    "huggingface_hub.hf_api:HfApi.upload_folder": _end_trial,
}


def turn_off() -> None:
    os.environ.update(_SETTINGS)
    os.environ.pop("MLFLOW_TRACKING_URI", None)
    hooks = Hooks(warn=lambda message: None)
    for path, hook in _HOOKS.items():
        hooks.on_import(path.partition(":")[0], partial(hooks.wrap, path, hook, "what the script reports"))
