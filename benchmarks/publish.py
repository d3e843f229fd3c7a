"""Rewrites the published tables and charts from the files in results/. Needs no GPU."""

import itertools
import json
import re
import statistics
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt

RESULTS = Path(__file__).parent / "results"
DOCS = Path(__file__).parents[1] / "docs"
PAGES = (DOCS.parent / "README.md", DOCS / "benchmarks.md")
COLOURS = {
    "rope_patch": "#d1495b", "unpatched": "#8d99ae", "torch.compile": "#30638e", "liger": "#00798c", "unsloth": "#66a182",
    "megatron": "#edae49", "unpatched, eager": "#30638e", "unpatched, sdpa": "#8d99ae",
}  # fmt: skip
# The file and row of each whole step in the headline chart.
HEADLINE = {
    "Qwen3-VL-8B whole GRPO step,\nnew prompt lengths": ("rollout_steps", "Qwen3-VL-8B, 1,024 px"),
    "Qwen3-VL-8B GRPO update, 1,024 px": ("trainers", "GRPO, 1,024 px, one micro-batch"),
    "Qwen3-0.6B LoRA, packed,\nlogits for one token": ("packing", "packed, 16 x 1,024"),
    "Llama-3.1-8B SFT, 12 layers,\n64% padding": ("trainers", "SFT, 64% padding"),
    "Qwen3-VL-8B DPO, 1,024 px": ("trainers", "DPO, 1,024 px, 8 pairs"),
    "Qwen2.5-VL-3B LoRA, 8 images": ("vision", "Qwen2.5-VL-3B, LoRA step, 8 images"),
    "Qwen3-0.6B LoRA": ("steps", "Qwen3-0.6B, LoRA step, 4 x 2,048"),
    "Qwen3-8B LoRA, 12 layers": ("steps", "Qwen3-8B, 12 layers, LoRA step, 4 x 2,048"),
    "Qwen3-0.6B generate": ("steps", "Qwen3-0.6B, generate 16 tokens"),
}
# The same for the README's table.
SUMMARY = {
    "Whole GRPO step, Qwen3-VL-8B, new prompt lengths": ("rollout_steps", "Qwen3-VL-8B, 1,024 px"),
    "The same at lengths seen before": ("rollout_steps", "Qwen3-VL-8B, 1,024 px, at lengths seen before"),
    "GRPO update, Qwen3-VL-8B, 1,024 px images": ("trainers", "GRPO, 1,024 px, one micro-batch"),
    "GRPO update, 512 px, in two micro-batches": ("trainers", "GRPO, 512 px, two micro-batches"),
    "DPO, Qwen3-VL-8B, 1,024 px images": ("trainers", "DPO, 1,024 px, 8 pairs"),
    "SFT, Qwen3-VL-2B, images packed and not padded": ("image_packing", "Qwen3-VL-2B, 96 samples"),
    "LoRA step, Qwen3-0.6B, packed, logits for one token": ("packing", "packed, 16 x 1,024"),
    "LoRA step, Qwen2.5-VL-3B, 8 images": ("vision", "Qwen2.5-VL-3B, LoRA step, 8 images"),
    "SFT, 12 layers of Llama-3.1-8B, 64% padding": ("trainers", "SFT, 64% padding"),
    "SFT, the same model, no padding": ("trainers", "SFT, nothing to save"),
}
SUMMARY_BASELINE = (
    "Times are in ms, with peak memory. Stock is transformers {transformers} with TRL {trl} and torch {torch}, under\n"
    "sdpa on one {gpu}. The models have LoRA, and random weights in bf16. A GRPO update leaves out\n"
    "generation. Except in the whole steps, Liger's layers stand in for hub kernels, with and without the plugin."
)
# The tables that begin with a column of gains, and whom these are over.
BASELINES = {
    "summary": "unpatched", "trainers": "unpatched", "unsloth_grpo": "unsloth", "image_packing": "unpatched",
    "rollout_steps": "unpatched",
}  # fmt: skip
# Where each card's results lie.
CARDS = {"H100": "", "H200": "h200/"}
SWEEPS = {"Towers": "tower_routes", "Packed and padded text": "text_routes"}


def load(name: str, part: str = "rows") -> dict[str, Any]:
    return json.loads((RESULTS / f"{name}.json").read_text())[part]


def pair(name: str, work: str) -> dict[str, Any]:
    row = load(name)[work]
    return {"unpatched": row.get("unpatched") or row["unpatched"], "rope_patch": row["rope_patch"]}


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
    if isinstance(value, dict):
        peaks = [
            f" ({value[key]:.1f} {unit})" for key, unit in (("peak_gib", "GiB"), ("peak_mib", "MiB")) if key in value
        ]
        return cell(value["ms"]) + "".join(peaks)
    return value if isinstance(value, str) else f"{value:,.0f}" if value >= 1e4 else f"{value:,.4g}"


def summary_rows() -> dict[str, Any]:
    return {title: pair(name, work) for title, (name, work) in SUMMARY.items()}


def by_card(name: str, over: str, under: str, form: str) -> dict[str, Any]:
    cards = {card: load(folder + name) for card, folder in CARDS.items()}
    return {
        work: {card: form.format(rows[work][over] / rows[work][under]) for card, rows in cards.items()}
        for work in load(name)
    }


def sweep_rows() -> dict[str, Any]:
    def row(points: list[dict[str, float]]) -> dict[str, str]:
        gains = sorted(point["unpatched"] / point["rope_patch"] for point in points)
        behind = [point["rope_patch"] / min(point.values()) - 1 for point in points]
        return {
            "points": str(len(points)),
            "over stock: least, median, most": f"{gains[0]:.2f}×, {statistics.median(gains):.2f}×, {gains[-1]:.2f}×",
            "within 5% of the best": str(sum(each <= 0.05 for each in behind)),
            "farthest from it": f"{max(behind):.1%}",
        }

    return {
        f"{title}, {card}": row(list(load(folder + name).values()))
        for card, folder in CARDS.items()
        for title, name in SWEEPS.items()
    }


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


WORKED_OUT: dict[str, Callable[[], dict[str, Any]]] = {
    "summary": summary_rows,
    "convergence": convergence_rows,
    "sweeps": sweep_rows,
    "rollout_rewards": reward_rows,
    "over_floor": partial(by_card, "kernels", "rope_patch", "floor", "{:.3f}"),
    "hybrids": partial(by_card, "hybrids", "unpatched", "rope_patch", "{:.2f}×"),
}


def table(name: str) -> str:
    rows = WORKED_OUT[name]() if name in WORKED_OUT else load(name)
    if baseline := BASELINES.get(name):
        rows = {
            work: {f"over {baseline}": f"{row[baseline]['ms'] / row['rope_patch']['ms']:.2f}×", **row}
            for work, row in rows.items()
        }
    columns = list(dict.fromkeys(column for row in rows.values() for column in row))
    lines = [["Work", *columns], ["---", *["--:"] * len(columns)]]
    lines += [[work, *(cell(row.get(column, "")) for column in columns)] for work, row in rows.items()]
    text = "".join(f"| {' | '.join(line)} |\n" for line in lines)
    return f"{text}\n{SUMMARY_BASELINE.format(**load('trainers', 'setup'))}\n" if name == "summary" else text


def with_current_tables(page: str) -> str:
    block = re.compile(r"<!-- (\w+) -->.*?<!-- end -->", re.DOTALL)
    return block.sub(lambda found: f"<!-- {found[1]} -->\n\n{table(found[1])}\n<!-- end -->", page)


def draw_speed() -> Any:
    figure, (steps, kernels) = plt.subplots(1, 2, figsize=(12, 4.6), layout="constrained")
    gains = [row["unpatched"]["ms"] / row["rope_patch"]["ms"] for row in itertools.starmap(pair, HEADLINE.values())]
    steps.bar_label(steps.barh(list(HEADLINE), gains, 0.6, color=COLOURS["rope_patch"]), fmt="%.2f×", padding=3)
    steps.axvline(1, color="0.2", linewidth=1)
    steps.set(title="Whole steps", xlabel="times as fast as stock", xlim=(0, 1.12 * max(gains)))
    rows = load("kernels")
    for place, row in enumerate(rows.values()):
        for slot, name in enumerate(name for name in COLOURS if name in row and name != "unpatched"):
            gain = row["unpatched"] / row[name]
            kernels.barh(place + 0.2 * slot - 0.3, gain, 0.19, color=COLOURS[name], label=name)
    kernels.set_yticks(range(len(rows)), list(rows))
    kernels.set(title="Kernels, forward and backward", xlabel="times as fast as stock")
    handles, labels = kernels.get_legend_handles_labels()
    legend = dict(zip(labels, handles, strict=True))
    kernels.legend(legend.values(), legend, loc="lower right", ncols=2, frameon=False, fontsize=8)
    for axis in (steps, kernels):
        axis.invert_yaxis()
    figure.suptitle("{gpu}, bf16, torch {torch}, transformers {transformers}".format(**load("kernels", "setup")))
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
    axes[1, 0].set_ylabel("gap from stock, sdpa")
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
