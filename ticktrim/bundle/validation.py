"""What no manifest from `compress` can say. Checksums cover every other file, and this one is easily edited."""

from collections.abc import Iterator, Mapping

from ticktrim.bundle.manifest import Manifest, Rung, version_of


def faults(manifest: Manifest, files: Mapping[str, bytes]) -> Iterator[str]:
    """Each value that makes no sense, in words. `files` holds every model that the manifest names."""
    signature = manifest.signature
    positives = {
        "format_version": manifest.format_version,
        "budget_us": manifest.budget_us,
        "rate_hz": manifest.rate_hz,
        "signal_variance": manifest.signal_variance,
        "the signature's window": signature.window,
        "the signature's features": signature.features,
        "the signature's break_s": signature.meaning.break_s,
        "the signature's horizon": signature.meaning.horizon,
    }
    yield from _not_positive(positives)
    if not 0 < manifest.min_fidelity < 1:
        yield f"min_fidelity is {manifest.min_fidelity:g}, and must lie between 0 and 1"
    if len(signature.meaning.inputs) not in (0, signature.features):
        yield f"{len(signature.meaning.inputs)} inputs are named, of {signature.features}"
    if not len(manifest.input_low) == len(manifest.input_high) == signature.features:
        yield f"its input ranges must each have {signature.features} numbers"
    elif any(low > high for low, high in zip(manifest.input_low, manifest.input_high, strict=True)):
        yield "input_low is above input_high"

    rungs = (manifest.dense, *manifest.ladder)
    if len({rung.file for rung in rungs}) < len(rungs):
        yield "two models have the same file"
    for rung in rungs:
        yield from (f"for {rung.file}, {fault}" for fault in _rung_faults(rung, files[rung.file], signature.window))


def _rung_faults(rung: Rung, model: bytes, window: int) -> Iterator[str]:
    if rung.version != version_of(model):
        yield f"the version is {rung.version}, and the file's is {version_of(model)}"
    yield from _not_positive(vars(rung.latency))
    yield from _not_positive({f"the width of {layer}": width for layer, width in rung.widths.items()})
    if rung.latency.p50_us > rung.latency.p99_us:
        yield "p50_us is above p99_us"
    if max(rung.fidelity, rung.test_fidelity) > 1:
        yield "a fidelity is above 1"
    if not 1 <= rung.history <= window:
        yield f"the history is {rung.history} ticks, of a window of {window}"


def _not_positive(values: Mapping[str, float | None]) -> Iterator[str]:
    for name, value in values.items():
        if value is not None and value <= 0:
            yield f"{name} is {value:g}, and must be above 0"
