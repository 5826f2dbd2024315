"""python -m benchmarks.pruning [PART ...] [--models NAME ...]: the compression tables of docs/benchmarks.md."""

import argparse
import time
from functools import cache

from threadpoolctl import threadpool_limits

from benchmarks.pruning import ingredients, rival, runs
from benchmarks.pruning.subject import SPEEDUPS, Subject
from benchmarks.publish import DOCS, measured_on, publish, table

PAGE = "benchmarks.md"
PARTS = {  # the header, what makes a model's row, and the models
    "window": (runs.WINDOW_HEADER, runs.window, tuple(SPEEDUPS)),
    "rival": (rival.HEADER, rival.compare, tuple(SPEEDUPS)),
    "refit": (runs.WINDOW_HEADER, runs.refit_only, ("deeplob", "lstm")),
    "stream": (runs.STREAM_HEADER, runs.stream, ("deeplob", "lstm")),
    "twice": (runs.WINDOW_HEADER, runs.twice, ("deeplob", "lstm", "tcn", "mlp")),
    "ingredients": (ingredients.HEADER, ingredients.ingredients, tuple(SPEEDUPS)),
    "zeros": (ingredients.ZEROS_HEADER, ingredients.zeros, tuple(SPEEDUPS)),
}


@threadpool_limits.wrap(limits=1, user_api="blas")  # idle BLAS threads spin, and would disturb the timings
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}; by default all")
    parser.add_argument("--models", nargs="+", choices=SPEEDUPS, default=SPEEDUPS, help="measure only these rows")
    options = parser.parse_args()
    if unknown := set(options.parts).difference(PARTS):
        parser.error(f"no such part: {', '.join(unknown)}")
    subject_of = cache(Subject)
    for part in options.parts or PARTS:
        header, row_of, names = PARTS[part]
        for name in (name for name in names if name in options.models):
            start = time.monotonic()
            try:
                cells = row_of(subject_of(name))
            except runs.NoBundle as refusal:
                cells = ["–"] * (len(header) - 2) + [f"no bundle: {refusal}"]
            rows = _published_rows(part) | {name: [name, *cells]}
            publish(PAGE, part, table(header, [rows[each] for each in names if each in rows]))
            print(f"{name} took {time.monotonic() - start:.0f} s", flush=True)


def _published_rows(part: str) -> dict[str, list[str]]:
    """By model. A row takes minutes, so each is written as it comes and can be measured again alone."""
    text = (DOCS / PAGE).read_text("utf-8").split(f"<!-- {part} -->")[1].split(f"<!-- /{part} -->")[0]
    if measured_on() not in text:
        return {}  # one table never mixes machines
    return {row[0]: row for row in (line[2:-2].split(" | ") for line in text.splitlines())}


main()
