"""What to load, and how to run it."""

from dataclasses import dataclass

from rwkv7.options.declare import option
from rwkv7.options.values import INTEGER, NAMED_STATES, SIZE, SWITCH, text


@dataclass(frozen=True, kw_only=True)
class EngineOptions:
    """None leaves the choice to the engine. A bad value raises `LoadError` when the engine starts."""

    model: str | None = option(
        text("MODEL"),
        "A file (.pth, .safetensors, .gguf), a folder, owner/repo, owner/repo/file, owner/repo/folder, "
        "owner/repo:Q4_K_M, a size (0.1b to 13.3b), demo, or synthetic:1.5B. "
        "By default 1.5b on a GPU and 0.4b on a CPU.",
    )
    template: str | None = option(
        text("g1|world"),
        "The chat format. By default world for RWKV-X or if the checkpoint's name says so, and otherwise g1.",
    )
    tokenizer: str | None = option(
        text("world|bytes|FILE"), "The vocabulary. By default it follows from the checkpoint."
    )
    device: str | None = option(text("cpu|cuda|cuda:N"), "By default a GPU if there is one.")
    dtype: str | None = option(text("float16|float32"), "The precision of the weights.")
    state_dtype: str | None = option(text("float16|float32"), "The precision of the recurrent state.")
    quantize: str | None = option(
        text("int8|int6|int4|w8a8|fp8"),
        "Weights of eight, six or four bits. w8a8 and fp8 also speed up a GPU's prompts and large batches.",
    )
    attention_window: int | None = option(
        INTEGER,
        "RWKV-X only: attend to just the last N tokens, and accept any length. It was not trained for that. "
        "By default it attends to all, up to 6144 tokens.",
    )
    speculate: str | None = option(
        text("off|lookup|PATH"),
        "Guess tokens and verify several in one step, which changes no reply beyond rounding. lookup guesses from the "
        "request's own text, and PATH is a drafter for this model, in a folder or on the hub. By default lookup.",
    )
    max_batch: int | None = option(
        INTEGER, "The most sequences that run at once. By default it follows from the free memory."
    )
    states: tuple[tuple[str, str], ...] = option(NAMED_STATES, "Tuned starting states, by name.", flag="state")
    allow_state_mismatch: bool = option(SWITCH, "Load a state that was tuned for other weights, with a warning.", False)
    # The device and the host keep room for one idle state, whatever their budget.
    device_cache: int | None = option(
        SIZE, "Room for idle states on the device, such as 2GiB. By default it follows from the free memory."
    )
    host_cache: int | None = option(
        SIZE, "Room for idle states in host memory. By default an eighth of what is free, up to 4GiB."
    )
    disk_cache: int | None = option(
        SIZE, "Room for state files in a folder. By default half of what the disk has for them, up to 32GiB."
    )
    state_folder: str | None = None  # from `SessionOptions`; without one, durable states stay in memory
    fixed_guesses: int | None = None  # in every round, however they fare, so that rounds can be timed
