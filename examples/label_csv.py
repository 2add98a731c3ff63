"""Label each row of a CSV file, in one batch. A schema holds every reply to the allowed values.

python label_csv.py reviews.csv labelled.csv --column text --model 1.5b
"""

import argparse
import csv
from typing import Literal

from pydantic import BaseModel

from rwkv7 import LLM, SamplingParams

INSTRUCTION = (
    'Label the review in JSON: "sentiment" is positive, neutral or negative; "mentions_price" is true or false.'
)


class Label(BaseModel):
    sentiment: Literal["positive", "neutral", "negative"]
    mentions_price: bool


parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("input", help="a CSV file in UTF-8, with a header")
parser.add_argument("output", help="a new file")
parser.add_argument("--column", default="text")
parser.add_argument("--model")
arguments = parser.parse_args()

with open(arguments.input, newline="", encoding="utf-8-sig") as file:
    reader = csv.DictReader(file, restval="")
    columns, rows = reader.fieldnames or [], list(reader)
if arguments.column not in columns:
    parser.error(f"there is no column {arguments.column!r}; --column takes one of {columns}")
if taken := Label.model_fields.keys() & columns:
    parser.error(f"the file has these columns already: {sorted(taken)}")
if any(None in row for row in rows):
    parser.error("a row has more cells than the header; put text with commas in quotes")

conversations = (
    [{"role": "system", "content": INSTRUCTION}, {"role": "user", "content": row[arguments.column]}] for row in rows
)
with LLM(arguments.model) as llm, open(arguments.output, "x", newline="", encoding="utf-8") as file:
    replies = llm.chat(conversations, SamplingParams(temperature=0), response_format=Label)
    writer = csv.DictWriter(file, [*columns, *Label.model_fields])
    writer.writeheader()
    writer.writerows(row | reply.parsed.model_dump() for row, reply in zip(rows, replies, strict=True))
