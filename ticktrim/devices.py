"""The `--device` of training and fine-tuning."""

from ticktrim.errors import InputError

_LONGEST_CAUSE = 100  # characters of torch's own message


def check_device(device: str) -> None:
    """Call this before long work, so that a wrong `--device` is refused at once."""
    import torch

    try:
        torch.ones(1, device=device).cpu()
    except (RuntimeError, AssertionError, ImportError) as error:  # torch raises all three for missing devices
        first_sentence = str(error).splitlines()[0].split(". ")[0]
        cause = first_sentence[:_LONGEST_CAUSE]
        raise InputError(f"torch cannot use the device {device!r} ({cause}): pass --device cpu") from error
