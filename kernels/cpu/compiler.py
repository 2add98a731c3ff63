"""Compiling kernels with Numba, and loading their machine code.

Kernels call nothing outside themselves, so each is cached as a plain object file. Numba's own cache would miss changes
in the files that a kernel imports, and would take a second to start its compiler even with nothing to compile.
"""

import ctypes
import hashlib
import logging
import sys
import threading
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numba
from llvmlite import binding

from rwkv7.kernels.cpu import object_cache
from rwkv7.kernels.cpu.target import CPU_FEATURES, CPU_NAME, IS_X86

log = logging.getLogger(__name__)

# Python never calls a kernel, and a kernel never allocates or raises.
_OPTIONS = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "_nrt": False, "error_model": "numpy"}

# For the functions that kernels call. Each is compiled once for each shape of tile and each constant that it is given.
inline = numba.njit(forceinline=True, **_OPTIONS)


class Function(NamedTuple):
    """Its code has Numba's calling convention: the addresses for the result and for an exception come first."""

    source: Callable[..., Any]
    argument_types: tuple[Any, ...]


_addresses: dict[Function, int] = {}
_lock = threading.Lock()


def address(function: Function) -> int:
    """Return where the function's machine code is. Blocks while it is loaded or compiled."""
    with _lock:
        if function not in _addresses:
            _addresses[function] = _load(function)
        return _addresses[function]


def entry_point(function: Function) -> Callable[..., int]:
    """Return a way to call a function of 64-bit words from Python. The call releases the interpreter lock."""
    code = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * (2 + len(function.argument_types)))(address(function))

    def call(*arguments: int) -> int:
        result = ctypes.c_int64()
        code(ctypes.addressof(result), 0, *arguments)
        return result.value

    return call


def _load(function: Function) -> int:
    name = function.source.__name__.strip("_")
    key = hashlib.sha256(f"{_environment()} {function.source.__module__} {function.argument_types}".encode())
    symbol = f"{name}_{key.hexdigest()[:20]}"
    code = object_cache.read(symbol)
    if code is None:
        log.info("Compiling kernel %d for this CPU: %s", len(_addresses) + 1, name)
        code = _compile(function, symbol)
        object_cache.write(symbol, code)
    linker = _linker()
    linker.add_object_file(binding.ObjectFileRef.from_data(code))
    linker.finalize_object()
    return int(linker.get_function_address(symbol))


def _compile(function: Function, symbol: str) -> bytes:
    compiled = numba.njit(function.argument_types, **_OPTIONS)(function.source)
    module = binding.parse_assembly(compiled.inspect_llvm(function.argument_types))
    module.get_function(compiled.overloads[function.argument_types].fndesc.llvm_func_name).name = symbol
    return bytes(_target_machine().emit_object(module))


@cache
def _environment() -> str:
    """Return all that a function's machine code depends on, besides which function it is."""
    sources = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))))
    versions = f"{sys.version_info[:2]} {numba.__version__} {binding.llvm_version_info}"
    settings = f"{numba.config.OPT!r} {numba.config.DISABLE_JIT}"
    return f"{sources.hexdigest()} {versions} {settings} {binding.get_process_triple()} {CPU_NAME} {CPU_FEATURES}"


@cache
def _linker() -> Any:
    return binding.create_mcjit_compiler(binding.parse_assembly(""), _target_machine())


def _target_machine() -> Any:
    """Return one with the settings of Numba's own."""
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    target = binding.Target.from_triple(binding.get_process_triple())
    relocation = "static" if IS_X86 else "default"
    return target.create_target_machine(CPU_NAME, CPU_FEATURES, 3, relocation, codemodel="jitdefault", jit=True)
