"""What a launch may assume of the GPU, and how one kernel overlaps the next.

From Hopper on, a kernel can start while the one before it still runs (programmatic dependent launch). It may then
read only what no earlier kernel of the same forward pass writes (weights, batch tables, its own layer's state), and
must call `wait_for_inputs` before it reads anything else, writes anything, or ends.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from rwkv7.kernels.language import cuda, tl, triton

# With more rows the gaps between kernels no longer matter, and programs that start early only take up room.
_MOST_OVERLAPPED_ROWS = 128
_RTX_SHARED_MEMORY = 99 * 1024
_PREFETCH = tl.constexpr("""{
    .reg .b32 thread;
    .reg .pred first;
    mov.u32 thread, %tid.x;
    setp.eq.u32 first, thread, 0;
    @first cp.async.bulk.prefetch.L2.global [$1], $2;
}""")
_PREFETCH_EACH = tl.constexpr("cp.async.bulk.prefetch.L2.global [$1], $2;")


@dataclass(frozen=True)
class Gpu:
    sm_count: int
    shared_memory: int  # bytes that one program may use
    has_hopper_features: bool  # programmatic dependent launch, and the tensor memory accelerator (TMA)

    @classmethod
    def of(cls, device: torch.device) -> Gpu:
        properties: Any = torch.cuda.get_device_properties(device)
        return cls(properties.multi_processor_count, properties.shared_memory_per_block_optin, properties.major >= 9)

    @property
    def is_data_centre(self) -> bool:
        """Whether it is no RTX card. Such a GPU has about three times the memory bandwidth for each SM."""
        return self.shared_memory > _RTX_SHARED_MEMORY

    @property
    def multiplies_from_shared_memory(self) -> bool:
        """Whether the tensor cores read an operand from there: on Hopper and after, but not on RTX cards."""
        return self.has_hopper_features and self.is_data_centre

    def overlap(self, rows: int) -> dict[str, bool]:
        """Return the launch arguments for a kernel that takes `OVERLAP`."""
        enabled = self.has_hopper_features and rows <= _MOST_OVERLAPPED_ROWS
        return {"OVERLAP": enabled, "launch_pdl": enabled}


@triton.jit
def start_next_kernel(OVERLAP: tl.constexpr):
    if OVERLAP:
        cuda.gdc_launch_dependents()


@triton.jit
def wait_for_inputs(OVERLAP: tl.constexpr):
    if OVERLAP:
        # With its own `gdc_wait` in a loop, Triton 3.9 no longer queues that loop's loads in shared memory.
        tl.inline_asm_elementwise("griddepcontrol.wait; // $0", "=r", [], tl.int32, False, pack=1)


@triton.jit
def prefetch(start, BYTES: tl.constexpr):
    """Have the TMA bring memory into the L2 cache. The address and size are multiples of 16."""
    tl.inline_asm_elementwise(_PREFETCH, "=r,l,r", [start, tl.full((), BYTES, tl.int32)], tl.int32, False, pack=1)


@triton.jit
def prefetch_each(starts, BYTES: tl.constexpr):
    """`prefetch` from each address of a tile."""
    tl.inline_asm_elementwise(_PREFETCH_EACH, "=r,l,r", [starts, tl.full((), BYTES, tl.int32)], tl.int32, False, pack=1)
