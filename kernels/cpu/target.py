"""The vector instructions of the processor that Numba compiles for.

Numba's variables NUMBA_CPU_NAME and NUMBA_CPU_FEATURES choose another processor, which is how tests reach each form.
"""

from typing import NamedTuple

from llvmlite import binding
from numba import config
from numba.core.codegen import get_host_cpu_features


class Target(NamedTuple):
    name: str
    lanes: int  # 32-bit values in a vector register
    registers: int
    dot: str  # the instruction that multiplies bytes: vpdpbusd, vpmaddubsw, sdot or none
    has_fma: bool = True
    has_float16: bool = True  # conversions from and to it


CPU_NAME: str = config.CPU_NAME or binding.get_host_cpu_name()
CPU_FEATURES: str = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
# Not `platform.machine()`, which on Windows names the hardware even to an x86 Python that an ARM processor emulates.
_ARCHITECTURE = binding.get_process_triple().partition("-")[0]
IS_X86 = _ARCHITECTURE == "x86_64"
IS_ARM = _ARCHITECTURE in ("aarch64", "arm64")


def _choose() -> Target:
    features = {feature[1:] for feature in CPU_FEATURES.split(",") if feature.startswith("+")}
    if features >= {"avx512f", "avx512bw", "avx512vnni"}:
        return Target("AVX-512 VNNI", 16, 32, "vpdpbusd")
    if features >= {"avx2", "fma", "f16c", "avxvnni"}:
        return Target("AVX-VNNI", 8, 16, "vpdpbusd")
    if features >= {"avx2", "fma", "f16c"}:
        return Target("AVX2", 8, 16, "vpmaddubsw")
    if IS_ARM and ("dotprod" in features or CPU_NAME.startswith("apple-m")):  # LLVM lists no features on macOS
        return Target("NEON with dot products", 4, 32, "sdot")
    if IS_ARM:
        return Target("NEON", 4, 32, "none")
    return Target("portable", 4, 16, "none", has_fma=False, has_float16=False)


TARGET = _choose()
LANES = TARGET.lanes
CACHE_LINE = 64
