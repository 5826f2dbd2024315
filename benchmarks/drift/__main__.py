import argparse
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.drift import pressure, swaps
from benchmarks.publish import DOCS, real_data
from ticktrim.bundle.manifest import Manifest
from ticktrim.bundle.store import read_bundle
from ticktrim.compression.pipeline import compress
from ticktrim.market.read import read

SCENARIOS = {
    "built-in": lambda case, _: pressure.contention(case, "built-in"),
    "prometheus": lambda case, _: pressure.contention(case, "prometheus"),
    "spinner": lambda case, _: pressure.spinner(case),
    "swaps": lambda case, options: swaps.swaps(case, options.swaps),
    "quiet": lambda case, options: pressure.quiet(case, options.quiet_s),
}


@dataclass(frozen=True)
class Case:
    bundle: Path
    manifest: Manifest
    rows: np.ndarray  # those after the training rows
    scratch: Path


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.drift")
    parser.add_argument("scenarios", nargs="*", metavar="SCENARIO", help=f"of {', '.join(SCENARIOS)}; default: all")
    parser.add_argument("--bundle", type=Path, default=DOCS.parent / "build" / "drift", help="made if it is missing")
    parser.add_argument("--swaps", type=int, default=200)
    parser.add_argument("--quiet-s", type=int, default=600)
    options = parser.parse_args()
    if unknown := set(options.scenarios) - set(SCENARIOS):
        parser.error(f"no scenario is named {unknown.pop()}")
    data = real_data() / "models" / "xet_features.parquet"
    if not options.bundle.exists():  # a budget that the dense model meets: it is chosen, above its faster rungs
        compress(data.with_name("lstm.onnx"), data, options.bundle, budget_us=50_000, calls="window", rate_hz=500)
    manifest = read_bundle(options.bundle).manifest
    rows = read([str(data)]).for_model(manifest.signature).rows
    for name in options.scenarios or SCENARIOS:
        with tempfile.TemporaryDirectory() as scratch:
            SCENARIOS[name](Case(options.bundle, manifest, rows[len(rows) * 7 // 10 :], Path(scratch)), options)


main()
