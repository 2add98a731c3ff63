"""The process behind `compile_check`. It reads a grammar and limits from each line, and answers with an error or "".

It runs as a script and imports nothing of this package, so that it starts quickly.
"""

import json
import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

_CPU_SECONDS = 1.0  # not those of the clock, so that a busy machine refuses no more than an idle one
_STACK_BYTES = 2**23  # half of what the engine's threads have


def _error(vocabulary: LLTokenizer, line: str) -> str:
    grammar, limits = json.loads(line)
    matcher = LLMatcher(vocabulary, grammar, log_level=0, limits=LLParserLimits(**limits))
    matcher.compute_bitmask()
    return matcher.get_error()


def _main() -> None:
    threading.stack_size(_STACK_BYTES)
    vocabulary, compiler = LLTokenizer("byte"), ThreadPoolExecutor(1)
    print("ready", flush=True)
    for line in sys.stdin:
        deadline = time.process_time() + _CPU_SECONDS
        error = compiler.submit(_error, vocabulary, line)
        while wait([error], timeout=0.05).not_done:
            if time.process_time() > deadline:
                os._exit(1)
        print(json.dumps(error.result()), flush=True)


if __name__ == "__main__":
    _main()
