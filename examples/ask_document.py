"""Ask many questions of one long document. It is read once, and each question starts from a copy of that state.

python ask_document.py report.txt "Who wrote it?" "What does it propose?" --model 1.5b
"""

import argparse
from pathlib import Path

from rwkv7 import LLM, SamplingParams

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("document", type=Path, help="a text file in UTF-8")
parser.add_argument("questions", nargs="+")
parser.add_argument("--model")
arguments = parser.parse_args()

reading = [
    {"role": "user", "content": arguments.document.read_text(encoding="utf-8-sig")},
    {"role": "assistant", "content": "I have read it."},
]
conversations = [[*reading, {"role": "user", "content": question}] for question in arguments.questions]
with LLM(arguments.model) as llm:
    replies = llm.chat(conversations, SamplingParams(temperature=0, max_tokens=200))

for question, reply in zip(arguments.questions, replies, strict=True):
    print(f"{question}\n{reply.text}\n({reply.prompt_tokens - reply.cached_tokens} tokens read)\n")
