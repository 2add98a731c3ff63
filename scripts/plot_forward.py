"""Draw docs/images/forward.svg from the table of peers in docs/performance.md. Needs matplotlib."""

import re
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parents[1] / "docs"
ROW = re.compile(r"^\| ([\d.]+B) \| (\d+x\d+) \| ([\d,]+) \| ([\d,]+) \|$", re.MULTILINE)


def main() -> None:
    rows = ROW.findall((DOCS / "performance.md").read_text(encoding="utf-8"))
    labels = [f"{model}  {case}" for model, case, _, _ in rows]
    ratios = [int(ours.replace(",", "")) / int(theirs.replace(",", "")) for _, _, ours, theirs in rows]
    with plt.rc_context({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 10}):
        figure, axes = plt.subplots(figsize=(7, 4.6), layout="constrained")
        axes.bar_label(axes.barh(labels, ratios, color="#0f766e", height=0.7), fmt="%.2f×", padding=4)
        axes.axvline(1, color="#111111", linewidth=1, linestyle="--")
        axes.set(xlabel="Tokens a second, as a multiple of Albatross's (dashed)", ylim=(len(rows) - 0.4, -0.6))
        axes.margins(x=0.12)
        axes.tick_params(axis="y", length=0)
        axes.spines[["top", "right", "left"]].set_visible(False)
        figure.savefig(DOCS / "images/forward.svg", metadata={"Date": None})


if __name__ == "__main__":
    main()
