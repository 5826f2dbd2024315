"""Loads object files into this process, so that nobody needs a linker to run the kernels.

LLVM's own loader does that anywhere, but merely importing LLVM takes 50 MB, a third of a server's memory. On
x86-64 Linux the job is small enough to do here, since the kernels have no variables and refer to everything
by its distance.
"""

import ctypes
import mmap
import sys
from collections.abc import Callable, Sequence

import numpy as np

from ticktrim.engine.kernels.cpu import ARCHITECTURE
from ticktrim.errors import TicktrimError

# ELF-64's records, and the values of their fields that matter here.
_HEADER = np.dtype({"names": ["sections", "section_count"], "formats": ["u8", "u2"], "offsets": [40, 60]})
_SECTION = np.dtype(
    {
        "names": ["name", "type", "flags", "address", "offset", "size", "link", "info", "alignment", "entry_size"],
        "formats": ["u4", "u4", "u8", "u8", "i8", "i8", "u4", "u4", "i8", "i8"],
    }
)
_SYMBOL = np.dtype(
    {"names": ["name", "info", "other", "section", "value", "size"], "formats": ["u4", "u1", "u1", "u2", "i8", "i8"]}
)
_RELOCATION = np.dtype([("offset", "i8"), ("type", "u4"), ("symbol", "u4"), ("addend", "i8")])
_SHT_SYMTAB = 2
_SHT_RELA = 4
_SHF_ALLOC = 2
_SHN_UNDEF = 0
_DISTANCES = {2, 4}  # R_X86_64_PC32 and R_X86_64_PLT32: symbol + addend − place, in 32 bits

_JUMP = b"\xff\x25\0\0\0\0"  # jmp to the address in the next 8 bytes, which reaches libm from anywhere
_PROCESS = ctypes.CDLL(None, use_errno=True)  # Python, libc and libm
_in_use: list[object] = []  # code is never unloaded: a function that points into it may be anywhere


def load(files: Sequence[bytes]) -> Callable[[str], int]:
    """Loads the files, each of which may call those before it. The result gives the address of a function."""
    if sys.platform == "linux" and ARCHITECTURE == "x86_64":
        return _load_elf(files)
    return _load_with_llvm(files)


def _load_with_llvm(files: Sequence[bytes]) -> Callable[[str], int]:
    import llvmlite.binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(jit=True)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
    for file in files:
        engine.add_object_file(llvm.ObjectFileRef.from_data(file))
    engine.finalize_object()
    _in_use.append(engine)
    return engine.get_function_address


def _load_elf(files: Sequence[bytes]) -> Callable[[str], int]:
    image = _Image()
    for file in files:
        image.add(file)
    memory = mmap.mmap(-1, len(image.code), mmap.MAP_PRIVATE)
    memory.write(image.code)
    start = np.frombuffer(memory, np.uint8).ctypes.data
    if _PROCESS.mprotect(ctypes.c_void_p(start), ctypes.c_size_t(len(memory)), mmap.PROT_READ | mmap.PROT_EXEC):
        raise TicktrimError("this process may not run generated code: look for MemoryDenyWriteExecute or SELinux")
    _in_use.append(memory)
    return lambda name: start + image.functions[name]


class _Image:
    """Object files, linked into one block that runs from any page."""

    def __init__(self) -> None:
        self.code = bytearray()
        self.functions: dict[str, int] = {}  # offsets in the code

    def add(self, file: bytes) -> None:
        header = np.frombuffer(file, _HEADER, 1)[0]
        sections = np.frombuffer(file, _SECTION, header["section_count"], header["sections"])
        contents = [file[section["offset"] : section["offset"] + section["size"]] for section in sections]
        starts = {
            index: self._append(contents[index], sections[index]["alignment"])
            for index in np.flatnonzero(sections["flags"] & _SHF_ALLOC)
        }

        (table,) = np.flatnonzero(sections["type"] == _SHT_SYMTAB)
        names = contents[sections[table]["link"]]
        offsets = {}  # by the symbol's number
        for number, symbol in enumerate(np.frombuffer(contents[table], _SYMBOL)):
            name = names[symbol["name"] : names.index(0, symbol["name"])].decode()
            if symbol["section"] in starts:
                offsets[number] = self.functions[name] = starts[symbol["section"]] + int(symbol["value"])
            elif name and symbol["section"] == _SHN_UNDEF:
                offsets[number] = self._import(name)

        for index in np.flatnonzero(sections["type"] == _SHT_RELA):
            for offset, kind, number, addend in np.frombuffer(contents[index], _RELOCATION).tolist():
                assert kind in _DISTANCES, f"a kernel needs an ELF relocation of type {kind}"
                place = starts[sections[index]["info"]] + offset
                self.code[place : place + 4] = (offsets[number] + addend - place).to_bytes(4, "little", signed=True)

    def _import(self, name: str) -> int:
        """The offset of a function from an earlier file, or of a jump to the process's own."""
        if name not in self.functions:
            address = ctypes.cast(_PROCESS[name], ctypes.c_void_p)
            self.functions[name] = self._append(_JUMP + bytes(address), alignment=16)
        return self.functions[name]

    def _append(self, data: bytes, alignment: int) -> int:
        self.code += bytes(-len(self.code) % max(alignment, 1))
        start = len(self.code)
        self.code += data
        return start
