"""What every benchmark shares: where the real data is, and how a table gets into the docs."""

import os
import re
from collections.abc import Iterable, Sequence
from importlib.metadata import version
from pathlib import Path

from ticktrim.engine.kernels.cpu import CPU

DOCS = Path(__file__).parent.parent / "docs"


def real_data() -> Path:
    """The folder that holds `market/` and `models/`."""
    if "TICKTRIM_TEST_DATA" not in os.environ:
        raise SystemExit("set TICKTRIM_TEST_DATA to a folder that holds market/ and models/")
    return Path(os.environ["TICKTRIM_TEST_DATA"])


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def measured_on() -> str:
    """The line under each table: the machine, the kind of CPU that the kernels are built for, and the libraries."""
    facts = dict(re.findall(r"^(model name|cpu family)\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE))
    name = f"{facts['model name']}, family {facts['cpu family']}" if "model name" in facts else CPU.architecture
    libraries = " and ".join(f"{library} {version(library)}" for library in ("onnxruntime", "grpcio"))
    return f"*Measured on {os.cpu_count()} cores ({name}, `{CPU.name}`), with {libraries}.*"


def publish(page: str, name: str, text: str) -> None:
    """Prints `text` and where it was measured, and puts both between `<!-- name -->` and `<!-- /name -->` in a page."""
    text = f"{text}\n\n{measured_on()}"
    print(f"\n{name}\n{text}", flush=True)
    path, start, end = DOCS / page, f"<!-- {name} -->", f"<!-- /{name} -->"
    pattern = f"{re.escape(start)}.*?{re.escape(end)}"
    new, count = re.subn(pattern, lambda _: f"{start}\n{text}\n{end}", path.read_text("utf-8"), flags=re.DOTALL)
    if count != 1:
        raise SystemExit(f"{path} has no place for the table {name}")
    path.write_text(new, "utf-8")
