"""The `--device` of training and fine-tuning."""

from ticktrim.errors import InputError


def check_device(device: str) -> None:
    """Call this before long work, so that a wrong `--device` is refused at once."""
    import torch

    try:
        torch.ones(1, device=device).cpu()
    except (RuntimeError, AssertionError, ImportError) as error:  # torch raises all three for missing devices
        cause = str(error).splitlines()[0].split(". ")[0][:100]
        raise InputError(f"torch cannot use the device {device!r} ({cause}): pass --device cpu") from error
