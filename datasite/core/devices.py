"""Selects the torch device on which a job runs."""

import os

lazy import torch

from datasite.core.errors import DatasiteError

DEVICE_VARIABLE, SLOT_VARIABLE = "DATASITE_DEVICE", "DATASITE_SLOT"  # set in each worker


def device() -> torch.device:
    """Return the torch device on which this site runs jobs.

    Returns:
        The device in the site's `device` setting. For "auto", the first available of CUDA, MPS and
            the CPU.

    Raises:
        DatasiteError: The configured device is unavailable.
    """
    setting = os.environ.get(DEVICE_VARIABLE, "auto")
    if setting.startswith("cuda") or (setting == "auto" and torch.cuda.is_available()):
        return _init_cuda(setting)
    if setting != "cpu" and torch.backends.mps.is_available():
        return torch.device("mps")
    if setting == "mps":
        raise _make_device_error(setting, "torch finds no Apple GPU here")
    return torch.device("cpu")


def _init_cuda(setting: str) -> torch.device:
    if not torch.backends.cuda.is_built():  # type: ignore[no-untyped-call]
        raise _make_device_error(setting, "this build of torch has no CUDA")
    try:
        torch.cuda.init()  # type: ignore[no-untyped-call]
    except RuntimeError as error:
        raise _make_device_error(setting, str(error).strip().rstrip(".")) from None
    # Studies are distributed over the GPUs. With "cuda:N", only that GPU is visible.
    return torch.device("cuda", int(os.environ.get(SLOT_VARIABLE, 0)) % torch.cuda.device_count())


def _make_device_error(setting: str, cause: str) -> DatasiteError:
    return DatasiteError(
        f"This site cannot compute on {setting}: {cause}. "
        'Fix that and run `datasite doctor`, or set device = "cpu" in the site\'s settings.'
    )
