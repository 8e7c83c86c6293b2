"""Choosing the device that batches and models go to."""

import torch

from barstore.errors import SettingsError


def choose_device(name: str) -> torch.device:
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        device = torch.device(name)
        torch.zeros(1, device=device).cpu()
    except (RuntimeError, AssertionError, ImportError) as error:  # torch raises each for this
        reason = str(error).splitlines()[0][:200]
        raise SettingsError(f"device {name!r} cannot be used ({reason}); use cpu or auto") from None
    return device
