"""Writes a model's program in the format of `engine/kernels/file_format.py`."""

import zlib

import numpy as np

from ticktrim.engine.kernels import tables
from ticktrim.engine.kernels.cpu import CPU_NUMBER
from ticktrim.engine.kernels.file_format import CHECKED_FROM, FILE, FORMAT_VERSION, MAGIC
from ticktrim.engine.planner.arena import Arena
from ticktrim.engine.planner.layout import make_program
from ticktrim.graph.columns import signal_columns
from ticktrim.graph.network import Network
from ticktrim.tick_rules import BREAK_S, longest_pause_ns


def program_file(network: Network, name: str, version: str) -> bytes:
    """For this process's kind of CPU."""
    signature = network.signature
    meaning = signature.meaning
    arena = Arena(FILE.itemsize)

    def put_text(text: str) -> int:
        return arena.put(np.frombuffer(text.encode(errors="replace") + b"\0", np.uint8))

    def put_texts(texts: tuple[str, ...]) -> int:
        return arena.put(np.array([put_text(text) for text in texts], np.int64))

    output_names = signal_columns(signature)
    fields = {
        "magic": MAGIC,
        "format_version": FORMAT_VERSION,
        "tables": tables.fingerprint(),
        "cpu": CPU_NUMBER,
        "name": put_text(name),
        "version": put_text(version),
        "outputs": len(output_names),
        "input_names": put_texts(meaning.inputs or ("",) * signature.features),
        "output_names": put_texts(output_names),
        "longest_pause_ns": longest_pause_ns(meaning.break_s or BREAK_S),
        "program": arena.put(make_program(network, [network.output]).memory),
    }
    file = np.zeros(arena.size, np.uint8)
    arena.copy_into(file)
    header = np.ndarray((), FILE, file)
    for field, value in fields.items():
        header[field] = value
    header["size"] = file.size
    header["checksum"] = zlib.crc32(file[CHECKED_FROM:].data)
    return file.tobytes()
