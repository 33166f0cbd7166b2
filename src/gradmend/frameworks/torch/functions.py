"""What diagnosis and `fix` both need to hook an `autograd.Function`."""

from collections.abc import Callable
from typing import Any

import torch


def unbound_apply() -> Callable[..., Any]:
    """`Function.apply` as it is now, taking the class first. From PyTorch 2.14 it is written in C."""
    method = vars(torch.autograd.Function)["apply"]
    return getattr(method, "__func__", method)
