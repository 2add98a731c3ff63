"""The options that several commands share. Their values are checked by the code that uses them."""

from typing import Annotated

from typer import Option

ModelOption = Annotated[
    str | None,
    Option(
        "--model",
        envvar="RWKV7_MODEL",
        metavar="MODEL",
        help="A file, a folder, owner/repo, owner/repo/file, a size (0.1b to 13.3b), demo, or synthetic:1.5B. "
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
MaxBatchOption = Annotated[
    int | None,
    Option(
        "--max-batch",
        envvar="RWKV7_MAX_BATCH",
        metavar="N",
        help="The most sequences that run at once. By default it follows from the free memory.",
    ),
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
