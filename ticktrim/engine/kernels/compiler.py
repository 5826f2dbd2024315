"""Turns the kernels into object files, for this process's kind of CPU. Only a child of `cache` imports it."""

import inspect
from collections.abc import Callable
from typing import Any

import llvmlite.binding as llvm
import numba

from ticktrim.engine.kernels import bounds, c_calls, python_calls, scoring, step
from ticktrim.engine.kernels.cpu import ARCHITECTURE, CPU, CPUS, Cpu
from ticktrim.engine.kernels.passes import FREESTANDING, run_pass

_STEP = {
    "ticktrim_run_pass": run_pass,
    "ticktrim_step_push": step.push,
    "ticktrim_step_work": step.work,
    "ticktrim_step_reset": step.reset,
    "ticktrim_step_prime": step.prime,
    "ticktrim_step_score": scoring.score,
    "ticktrim_step_push_many": scoring.push_many,
    "ticktrim_step_last_far": bounds.last_far,
    "ticktrim_step_mark_far": bounds.mark_far,
}
_PYTHON = {f"ticktrim_python_{function.__name__}": function for function in python_calls.ENTRY_POINTS}
_C = {f"ticktrim_{function.__name__}": function for function in c_calls.ENTRY_POINTS}


def compile_unit(unit: str) -> bytes:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.initialize_native_asmparser()
    for symbol in _STEP:
        llvm.add_symbol(symbol, 1)  # numba insists on an address for what a function calls, though none runs here
    if unit == "c":
        plainest = next((cpu for cpu in CPUS.values() if cpu.architecture == CPU.architecture), CPU)
        return _object_file(_C, _target_machine(plainest))
    return _object_file(_STEP if unit == "step" else _PYTHON, _target_machine(CPU))


def _target_machine(cpu: Cpu) -> llvm.TargetMachine:
    triple = llvm.get_process_triple() if cpu.architecture == ARCHITECTURE else f"{cpu.architecture}-unknown-linux-gnu"
    features = ",".join(f"+{feature}" for feature in cpu.features)
    target = llvm.Target.from_triple(triple)
    return target.create_target_machine(cpu.llvm_name, features, opt=3, reloc="pic", codemodel="small")


def _generate(symbol: str, function: Callable[..., Any], machine: llvm.TargetMachine) -> llvm.ModuleRef:
    """A module that defines `symbol` and nothing else: a C function whose arguments and result are int64s."""
    declared = inspect.signature(function)
    result = numba.void if declared.return_annotation is None else numba.int64
    generated = numba.cfunc(result(*[numba.int64] * len(declared.parameters)), **FREESTANDING)(function)
    module = llvm.parse_assembly(generated.inspect_llvm())
    module.triple = machine.triple
    module.data_layout = str(machine.target_data)
    for value in [*module.functions, *module.global_variables]:
        if value.name == generated.native_name:
            value.name = symbol
            value.visibility = "hidden" if symbol in _STEP else "default"  # no part of the C library's interface
            value.add_function_attribute("noinline")  # so that all its callers run the same machine code
        elif not value.is_declaration:
            value.linkage = "internal"
    return module


def _object_file(functions: dict[str, Any], machine: llvm.TargetMachine) -> bytes:
    module, *others = [_generate(symbol, inspect.unwrap(function), machine) for symbol, function in functions.items()]
    for other in others:
        module.link_in(other)
    options = llvm.create_pipeline_tuning_options(speed_level=3)
    options.slp_vectorization = False  # the kernels say which vectors they want
    passes = llvm.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    return machine.emit_object(module)
