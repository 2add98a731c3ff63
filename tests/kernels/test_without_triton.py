import subprocess
import sys

from random_model import write_random_model

PROGRAM = """
import sys
sys.modules["triton"] = None
from rwkv7 import LLM, SamplingParams
print(len(LLM(sys.argv[1], device="cpu").generate("abc", SamplingParams(max_tokens=5, ignore_eos=True)).token_ids))
"""


def test_the_cpu_path_runs_where_triton_cannot_be_installed(tmp_path):
    model = write_random_model(tmp_path / "model.pth")
    done = subprocess.run([sys.executable, "-P", "-c", PROGRAM, model], capture_output=True, text=True, check=False)
    assert done.stdout == "5\n", done.stderr
