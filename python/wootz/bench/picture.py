"""Draws the benchmark's results: the kernels beside their fastest rivals, and vLLM without and with Wootz."""

import csv
import hashlib
import itertools
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

try:
    from matplotlib import rc_context
    from matplotlib.figure import Figure
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(f"--plot needs {error.name}: pip install 'wootz[plot]'") from error

H100 = "NVIDIA H100 80GB HBM3"
RECORDED = Path(__file__).with_name("h100_rivals.csv")  # Those that cannot be timed in the same run.
OUR_OWN = ("wootz", "wootz_no_pdl", "separate", "alone", "late")
OURS, THEIRS, INK = "#1f5fbf", "#e8973a", "#333333"
COLUMNS, LINE_INCHES = 3, 0.17
STYLE: dict[Any, Any] = {"font.size": 8, "svg.fonttype": "none", "svg.hashsalt": "wootz"}


class Bar(NamedTuple):
    op: str
    shape: str
    us: float
    rival: str
    rival_us: float
    limit_us: float | None


def bars(results: Sequence[dict[str, Any]]) -> Iterator[Bar]:
    """Of the rows that have a rival."""
    with RECORDED.open() as file:
        recorded = {(H100, row["op"], row["shape"]): {row["rival"]: float(row["us"])} for row in csv.DictReader(file)}
    for row in results:
        rivals = recorded.get((row["gpu"], row["op"], row["shape"]), {})
        if rivals := rivals | {name: us for name, us in row["us"].items() if name not in OUR_OWN}:
            best = min(rivals, key=rivals.__getitem__)
            yield Bar(row["op"], row["shape"], row["us"]["wootz"], best, rivals[best], row.get("limit_us"))


def digest(results: Sequence[dict[str, Any]]) -> str:
    return hashlib.sha256(json.dumps(list(bars(results))).encode()).hexdigest()


def _legend(figure: Figure, title: str) -> None:
    handles, labels = figure.axes[0].get_legend_handles_labels()
    legend = dict(zip(labels, handles, strict=True))
    figure.legend(legend.values(), legend, loc="outside upper center", ncols=3, title=title, frameon=False)


def _columns(drawn: Sequence[Bar]) -> list[list[Bar | str]]:
    """About equally long, with each op whole under its name."""
    ops = list(dict.fromkeys(bar.op for bar in drawn))
    groups: list[list[Bar | str]] = [[op, *(bar for bar in drawn if bar.op == op)] for op in ops]
    ends = list(itertools.accumulate(map(len, groups)))
    columns: list[list[Bar | str]] = [[] for _ in range(COLUMNS)]
    for group, end in zip(groups, ends, strict=True):
        columns[(end - len(group) // 2 - 1) * COLUMNS // ends[-1]] += group
    return [column for column in columns if column]


def _draw_column(axes: Any, column: Sequence[Bar | str], lines: int, full: str) -> None:
    def write(x: float, y: float, text: str, **style: Any) -> None:
        axes.text(x, y, text, va="center", color=INK, **style)

    for y, bar in enumerate(column):
        if isinstance(bar, str):
            write(-2, y + 0.1, bar, ha="right", weight="bold")
            continue
        least = bar.limit_us or min(bar.us, bar.rival_us)
        axes.barh(y - 0.2, 100 * least / bar.us, 0.4, color=OURS, label="Wootz")
        axes.barh(y + 0.2, 100 * least / bar.rival_us, 0.4, color=THEIRS, label="The fastest rival")
        write(-2, y, bar.shape, ha="right")
        write(107, y, f"{bar.rival_us / bar.us:.2f}x {bar.rival}")
    axes.axvline(100, color=INK, linewidth=0.8, linestyle="--", label=full)
    axes.set(xlim=(0, 105), ylim=(lines, -1), yticks=[], xticks=[0, 50, 100], xticklabels=["0", "50%", "100%"])
    axes.spines[["top", "right", "left"]].set_visible(False)


def _kernels(drawn: Sequence[Bar], gpus: str) -> Figure:
    """As shares of the speed that the card allows."""
    columns, full = _columns(drawn), "The card's limit" if drawn[0].limit_us else "The faster of the two"
    lines = max(map(len, columns))
    figure = Figure((4.2 * len(columns), 1 + LINE_INCHES * lines), layout="constrained")
    for axes, column in zip(figure.subplots(1, len(columns), squeeze=False)[0], columns, strict=True):
        _draw_column(axes, column, lines, full)
    _legend(figure, f"Speed on {gpus}. Longer is faster.")
    return figure


def _serving(drawn: Sequence[Bar], gpus: str) -> Figure:
    """A column for each number of requests, and a line for each model."""
    steps = {(model, int(count)): bar for bar in drawn for model, _, count in [bar.shape.rpartition("_")]}
    models, counts = list(dict.fromkeys(model for model, _ in steps)), sorted({count for _, count in steps})
    figure = Figure((1.4 + 2.7 * len(counts), 1 + 0.45 * len(models)), layout="constrained")
    for axes, count in zip(figure.subplots(1, len(counts), sharey=True, squeeze=False)[0], counts, strict=True):
        for y, bar in ((y, steps[model, count]) for y, model in enumerate(models) if (model, count) in steps):
            without, ours = (count * 1e6 / us for us in (bar.rival_us, bar.us))
            axes.bar_label(axes.barh(y - 0.2, without, 0.4, color=THEIRS, label="vLLM"), [f" {without:,.0f}"])
            label = f" {ours:,.0f}, {ours / without:.2f}x"
            axes.bar_label(axes.barh(y + 0.2, ours, 0.4, color=OURS, label="vLLM with Wootz"), [label], weight="bold")
        axes.set_title(f"{count} request{'s' * (count > 1)}", loc="left")
        axes.set(xmargin=0.5, xticks=[], ylim=(len(models) - 0.5, -0.5))
        axes.set_yticks(range(len(models)), models)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    _legend(figure, f"Tokens a second while decoding, on {gpus}")
    return figure


def draw(results: Sequence[dict[str, Any]], beside: Path) -> Iterator[Path]:
    """Writes an SVG of the kernels and one of serving, where they have rows."""
    if not any(bars(results)):
        raise ValueError("no row of these results has a rival, so there is nothing to draw")
    for name, make, rows in (
        (beside.stem, _kernels, [row for row in results if not row["op"].startswith("serve_")]),
        (f"{beside.stem}-serve", _serving, [row for row in results if row["op"] == "serve_step"]),
    ):
        if drawn := list(bars(rows)):
            path, metadata = (
                beside.with_name(f"{name}.svg"),
                {"Date": None, "Creator": None, "Identifier": digest(rows)},
            )
            with rc_context(STYLE):
                make(drawn, " and ".join(dict.fromkeys(row["gpu"] for row in rows))).savefig(path, metadata=metadata)
            yield path
