"""What to load, and how to run it."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class EngineOptions:
    """None leaves the choice to the engine. A bad value raises `LoadError` when the engine starts."""

    model: str | None = None
    tokenizer: str | None = None  # "world", "bytes" or a file
    device: str | None = None  # "cpu", "cuda" or "cuda:N"
    dtype: str | None = None  # "float16" or "float32"
    state_dtype: str | None = None
    quantize: str | None = None  # "int8", "w8a8" or "fp8"
    max_batch: int | None = None
    states: tuple[tuple[str, str], ...] = ()  # the name and file of each tuned state
    allow_state_mismatch: bool = False  # load a state that was tuned for other weights
    state_folder: str | None = None  # without one, durable states stay in memory
    # Bytes for states that wait for their next turn. Device and host keep room for one, whatever their budget.
    device_cache: int | None = None
    host_cache: int | None = None
    disk_cache: int | None = None
