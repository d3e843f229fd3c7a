"""Rewrites the published tables and charts from the files in results/. Needs no GPU."""

import json
import re
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt

RESULTS = Path(__file__).parent / "results"
DOCS = Path(__file__).parents[1] / "docs"
PAGES = (DOCS.parent / "README.md", DOCS / "benchmarks.md")
COLOURS = {"rope_patch": "#d1495b", "unpatched, eager": "#30638e", "unpatched, sdpa": "#8d99ae"}
SUMMARY = (
    "A step is generation, rewards and the weight update, for 2 prompts with 8 completions of 128 tokens each.\n"
    "The models have LoRA and random weights in bf16. Each bar compares the medians of three steps on one GPU,\n"
    "with transformers {transformers}, TRL {trl} and torch {torch}; Unsloth has its own versions of the first two.\n"
    "The dark bars have new prompt lengths in each step, which slows unpatched generation. A long run repeats\n"
    "lengths, and gains less. The light bar shows that for Qwen3.5.\n"
)
# The tables that begin with a column of speed-ups, and the two contenders that it compares.
COMPARED = {
    **dict.fromkeys(("rollout_steps", "trainers", "image_packing", "packing"), ("unpatched", "rope_patch")),
    "rollout_unsloth": ("unsloth", "unsloth + rope_patch"),
}


def load(name: str, part: str = "rows") -> dict[str, Any]:
    return json.loads((RESULTS / f"{name}.json").read_text())[part]


def card(name: str) -> str:
    return load("convergence_llama" if name == "convergence" else name, "setup")["gpu"].split()[1]


def speed_up(name: str, row: dict[str, Any]) -> float:
    before, after = COMPARED[name]
    return row[before]["median"] / row[after]["median"]


def convergence() -> dict[str, Any]:
    return {shape: runs for path in sorted(RESULTS.glob("convergence_*")) for shape, runs in load(path.stem).items()}


def gaps(runs: dict[str, Any], name: str) -> list[float]:
    return [abs(a - b) for a, b in zip(runs[name]["loss"], runs["unpatched, sdpa"]["loss"], strict=True)]


def convergence_rows() -> dict[str, Any]:
    def row(runs: dict[str, Any]) -> dict[str, str]:
        cells = {
            f"{name}: mean, largest gap": f"{statistics.mean(gaps(runs, name)):.5f}, {max(gaps(runs, name)):.4f}"
            for name in ("unpatched, eager", "rope_patch")
        }
        return {**cells, "GiB held: early, late": "{early_gib:.3f}, {late_gib:.3f}".format(**runs["rope_patch"])}

    return {shape: row(runs) for shape, runs in convergence().items()}


def cell(value: Any) -> str:
    if not isinstance(value, dict):
        return value if isinstance(value, str) else f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
    text = cell(value["median"])
    if "lowest" in value:
        text += f" ±{(value['highest'] - value['lowest']) / 2 / value['median']:.0%}"
    units = {"peak_gib": "GiB", "peak_mib": "MiB"}
    return text + "".join(f" ({value[key]:.1f} {unit})" for key, unit in units.items() if key in value)


def reward_rows() -> dict[str, Any]:
    def cell(runs: list[dict[str, Any]], first: int) -> str:
        means = [statistics.mean(run["reward"][first - 1 : first + 4]) for run in runs]
        return f"{statistics.mean(means):.2f} ({min(means):.2f} to {max(means):.2f})"

    seeds = load("rollout_rewards").values()
    return {
        f"Steps {first} to {first + 4}": {
            name: cell([seed[name] for seed in seeds], first) for name in ("unpatched", "rope_patch")
        }
        for first in (1, 11, 21, 36)
    }


DERIVED: dict[str, Callable[[], dict[str, Any]]] = {"convergence": convergence_rows, "rollout_rewards": reward_rows}


def table(name: str) -> str:
    if name == "summary":
        return SUMMARY.format(**load("rollout_steps", "setup"))
    rows = DERIVED[name]() if name in DERIVED else load(name)
    if name in COMPARED:
        rows = {work: {"speed-up": f"{speed_up(name, row):.2f}×", **row} for work, row in rows.items()}
    columns = list(dict.fromkeys(column for row in rows.values() for column in row))
    lines = [[f"On an {card(name)}", *columns], ["---", *["--:"] * len(columns)]]
    lines += [[work, *(cell(row.get(column, "")) for column in columns)] for work, row in rows.items()]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def with_current_tables(page: str) -> str:
    block = re.compile(r"<!-- (\w+) -->.*?<!-- end -->", re.DOTALL)
    return block.sub(lambda found: f"<!-- {found[1]} -->\n\n{table(found[1])}\n<!-- end -->", page)


def draw_speed() -> Any:
    rows = [(name, work, row) for name in ("rollout_steps", "rollout_unsloth") for work, row in load(name).items()]
    figure, axis = plt.subplots(figsize=(9, 0.42 * len(rows) + 1.2), layout="constrained")
    for place, (name, work, row) in enumerate(rows):
        before, after = (row[contender]["median"] / 1e3 for contender in COMPARED[name])
        bar = axis.barh(place, before / after, 0.65, color=COLOURS["rope_patch"], alpha=0.5 if "seen" in work else 1)
        axis.bar_label(bar, [f"{before / after:.1f}×  ({before:.1f} s → {after:.1f} s)"], padding=4)
    labels = [
        "the same, at prompt lengths seen before"
        if "seen" in work
        else f"{work}{', under Unsloth' * ('unsloth' in name)} ({card(name)})"
        for name, work, _ in rows
    ]
    axis.set_yticks(range(len(rows)), labels)
    axis.invert_yaxis()
    axis.axvline(1, color="0.2", linewidth=1)
    axis.set(xlabel="times as fast as without rope_patch", xlim=(0, 1.4 * axis.get_xlim()[1]))
    figure.suptitle("A whole GRPO step, generation included, on one GPU")
    return figure


def draw_convergence() -> Any:
    figure, axes = plt.subplots(2, len(convergence()), figsize=(15, 5.2), sharex=True, layout="constrained")
    for (losses, distances), (shape, runs) in zip(axes.T, convergence().items(), strict=True):
        for (name, run), width in zip(runs.items(), (4, 2.5, 1), strict=True):
            losses.plot(run["loss"], color=COLOURS[name], linewidth=width, label=name)
            if name != "unpatched, sdpa":
                distances.plot(gaps(runs, name), color=COLOURS[name], linewidth=0.8)
        losses.set_title(shape, fontsize=10)
        distances.set_xlabel("step")
    axes[0, 0].set_ylabel("loss")
    axes[1, 0].set_ylabel("gap from unpatched, sdpa")
    axes[0, -1].legend(frameon=False)
    return figure


def main() -> None:
    for page in PAGES:
        page.write_text(with_current_tables(page.read_text()))
    plt.rcParams.update({"axes.spines.top": False, "axes.spines.right": False})
    for name, draw in (("speed", draw_speed), ("convergence", draw_convergence)):
        draw().savefig(DOCS / "images" / f"{name}.png", dpi=110)


if __name__ == "__main__":
    main()
