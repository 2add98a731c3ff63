"""The options that several commands share. Their values are checked by the code that uses them."""

from typing import Annotated

from typer import BadParameter, Option

from rwkv7.engine.units import in_bytes, in_seconds


def parse_size(text: str) -> int:
    try:
        return in_bytes(text)
    except ValueError as error:
        raise BadParameter(str(error)) from None


def parse_duration(text: str) -> float:
    try:
        seconds = in_seconds(text)
    except ValueError as error:
        raise BadParameter(str(error)) from None
    if not seconds:
        raise BadParameter("it must be more than 0")
    return seconds


def named_states(values: list[str] | None) -> tuple[tuple[str, str], ...]:
    states = [value.partition("=")[::2] for value in values or ()]
    if not all(name and file for name, file in states):
        raise BadParameter("it must be NAME=FILE", param_hint="--state")
    return tuple(states)


ModelOption = Annotated[
    str | None,
    Option(
        "--model",
        envvar="RWKV7_MODEL",
        metavar="MODEL",
        help="A file (.pth, .safetensors, .gguf), a folder, owner/repo, owner/repo/file, owner/repo/folder, "
        "owner/repo:Q4_K_M, a size (0.1b to 13.3b), demo, or synthetic:1.5B. "
        "By default 1.5b on a GPU and 0.4b on a CPU.",
    ),
]
TemplateOption = Annotated[
    str | None,
    Option(
        "--template",
        envvar="RWKV7_TEMPLATE",
        metavar="g1|world",
        help="The chat format. By default world if the checkpoint's name says so, and otherwise g1.",
    ),
]
TokenizerOption = Annotated[
    str | None,
    Option(
        "--tokenizer",
        envvar="RWKV7_TOKENIZER",
        metavar="world|bytes|FILE",
        help="The vocabulary. By default it follows from the checkpoint.",
    ),
]
DeviceOption = Annotated[
    str | None,
    Option("--device", envvar="RWKV7_DEVICE", metavar="cpu|cuda|cuda:N", help="By default a GPU if there is one."),
]
DtypeOption = Annotated[
    str | None,
    Option("--dtype", envvar="RWKV7_DTYPE", metavar="float16|float32", help="The precision of the weights."),
]
StateDtypeOption = Annotated[
    str | None,
    Option(
        "--state-dtype",
        envvar="RWKV7_STATE_DTYPE",
        metavar="float16|float32",
        help="The precision of the recurrent state.",
    ),
]
QuantizeOption = Annotated[
    str | None,
    Option(
        "--quantize",
        envvar="RWKV7_QUANTIZE",
        metavar="int8|int6|int4|w8a8|fp8",
        help="Weights of eight, six or four bits. w8a8 and fp8 also speed up a GPU's prompts and large batches.",
    ),
]
MaxBatchOption = Annotated[
    int | None,
    Option(
        "--max-batch",
        envvar="RWKV7_MAX_BATCH",
        metavar="N",
        help="The most sequences that run at once. By default it follows from the free memory.",
    ),
]
AllowStateMismatchOption = Annotated[
    bool,
    Option(
        "--allow-state-mismatch",
        envvar="RWKV7_ALLOW_STATE_MISMATCH",
        help="Load a --state that was tuned for other weights, with a warning.",
    ),
]

DataDirOption = Annotated[
    str | None,
    Option(
        "--data-dir",
        envvar="RWKV7_DATA_DIR",
        metavar="FOLDER",
        help="Where sessions are kept. By default the platform's folder for user data.",
    ),
]
SessionStoreOption = Annotated[
    str | None,
    Option(
        "--session-store",
        envvar="RWKV7_SESSION_STORE",
        metavar="URL",
        help="Keep the turn logs in Valkey or Redis, as redis://HOST:PORT. By default in the data folder.",
    ),
]
AllowLossyStoreOption = Annotated[
    bool,
    Option(
        "--allow-lossy-store",
        envvar="RWKV7_ALLOW_LOSSY_STORE",
        help="Use a --session-store whose settings can lose acknowledged turns, or are hidden.",
    ),
]
StateStoreOption = Annotated[
    str | None,
    Option(
        "--state-store",
        envvar="RWKV7_STATE_STORE",
        metavar="URL",
        help="Keep the state files in a shared folder, or in s3://BUCKET/PREFIX. By default in the data folder.",
    ),
]
DeviceCacheOption = Annotated[
    int | None,
    Option(
        "--device-cache",
        envvar="RWKV7_DEVICE_CACHE",
        metavar="SIZE",
        parser=parse_size,
        help="Room for idle states on the device, such as 2GiB. By default it follows from the free memory.",
    ),
]
HostCacheOption = Annotated[
    int | None,
    Option(
        "--host-cache",
        envvar="RWKV7_HOST_CACHE",
        metavar="SIZE",
        parser=parse_size,
        help="Room for idle states in host memory. By default an eighth of what is free, up to 4GiB.",
    ),
]
DiskCacheOption = Annotated[
    int | None,
    Option(
        "--disk-cache",
        envvar="RWKV7_DISK_CACHE",
        metavar="SIZE",
        parser=parse_size,
        help="Room for state files in a folder. By default half of what the disk has for them, up to 32GiB.",
    ),
]

EncodingOption = Annotated[
    str | None,
    Option("--encoding", metavar="NAME", help="The file's encoding, such as cp1252 or gb18030. By default Unicode."),
]
QuestionColumnOption = Annotated[
    str | None, Option("--question-column", metavar="NAME", help="The column or field with the user's message.")
]
SystemColumnOption = Annotated[
    str | None, Option("--system-column", metavar="NAME", help="The column or field with the system text.")
]
TextColumnOption = Annotated[
    str | None, Option("--text-column", metavar="NAME", help="The column or field with raw text, in no chat format.")
]

MaxTokensOption = Annotated[
    int | None,
    Option("--max-tokens", metavar="N", help="The most tokens to generate: by default 4096 in chat, otherwise 256."),
]
TemperatureOption = Annotated[float | None, Option("--temperature", metavar="T", help="0 is greedy; by default 1.")]
TopPOption = Annotated[
    float | None,
    Option("--top-p", metavar="P", help="Sample from this much probability: by default 0.5 in chat, otherwise 1."),
]
TopKOption = Annotated[int | None, Option("--top-k", metavar="K", help="Sample from this many tokens at most.")]
SeedOption = Annotated[int | None, Option("--seed", metavar="N", help="Make the sample repeatable.")]
StopOption = Annotated[list[str] | None, Option("--stop", metavar="TEXT", help="Stop at this text. Repeatable.")]
