"""Where the demo model's files are, in a checkout."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
LEXICON = ROOT / "build/demo/lexicon.json.gz"
MODEL = ROOT / "weights/demo/model.safetensors"
TOKENIZER = ROOT / "weights/demo/tokenizer.json"
HELD_OUT = ROOT / "tests/data/held_out.txt"
