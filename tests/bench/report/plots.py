"""Plots of the results, as PNG files."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from experiments import CROWDS, FOOTPRINTS, KIB, MIB, PEERS, SIZES, SMALL, Cell, cells_of
from matplotlib.figure import Figure as Canvas  # type: ignore[import]
from results import Results
from targets import pick, size_name

# Okabe and Ito's colours, which stay apart for colour-blind readers. The plugin's lines are solid.
STYLES = {
    "control": ("#999999", "--."),
    "rc": ("#000000", "--."),
    "native": ("#999999", "--."),
    "ud": ("#000000", "--."),
    "staged": ("#0072b2", "-o"),
    "lent": ("#56b4e9", "-D"),
    "rd": ("#d55e00", "-o"),
    "xrc": ("#e69f00", "-D"),
    "rxm": ("#009e73", "--s"),
    "rxd": ("#cc79a7", "--^"),
    "ucx": ("#56b4e9", "--v"),
}


def draw(axes: Any, link: str, points: Sequence[tuple[float, float, float, float]]) -> None:
    """Each point is x, y and the ends of its bar."""
    if not points:
        return
    label = link.split("/")[-1]
    colour, style = STYLES[label]
    xs, ys, lows, highs = zip(*points)
    axes.plot(xs, ys, style, color=colour, label=label, markersize=4, linewidth=1.3)
    axes.vlines(xs, lows, highs, color=colour, alpha=0.45, linewidth=1.3)


def label_x(axes: Any, title: str, ticks: Sequence[int], name: Callable[[int], str]) -> None:
    axes.set_xscale("log")
    axes.set_xticks(ticks, [name(tick) for tick in ticks])
    axes.set_xlabel(title)
    axes.minorticks_off()
    axes.grid(alpha=0.25)


def log_y(axes: Any, base: int) -> None:
    axes.set_yscale("log", base=base)
    axes.yaxis.set_major_formatter("{x:.3g}")


def ratio_panel(
    axes: Any, results: Results, cells: list[Cell], baseline: str, links: Sequence[str]
) -> None:
    """`cells` differ in size, or else in their number of connections."""
    by_size = len({cell.number for cell in cells}) > 1
    xs = [cell.number if by_size else cell.experiment.connections for cell in cells]
    for index, link in enumerate(links):
        # Lines are set a little apart, so that their bars do not hide one another.
        shift = (1.07 if by_size else 1.04) ** (index - len(links) / 2)
        ratios = zip(xs, (results.ratio(cell.on(link), baseline) for cell in cells))
        draw(axes, link, [(x * shift, *ratio) for x, ratio in ratios if ratio])
    axes.axhline(1, color="black", linewidth=0.6)
    work = cells[0].work
    kind = {"hot": "Rate with a hot sender"}.get(work, work.capitalize())
    axes.set_title(
        f"{kind} ÷ {baseline} ({'lower' if work == 'latency' else 'higher'} is better)", size=10
    )
    if by_size:
        label_x(axes, "message size", xs, size_name)
    else:
        label_x(axes, f"connections, at {size_name(cells[0].number)}", xs, "{:,}".format)


def srq(canvas: Any, results: Results) -> None:
    sizes = cells_of(*SIZES)
    short, long = (
        [cell for cell in cells_of(SMALL, *CROWDS) if cell.number == size] for size in (64, 4 * KIB)
    )
    panels = [(cells, work) for cells in (sizes, short) for work in ("latency", "rate")]
    panels += [(short, "hot"), (long, "rate")]
    canvas.set_size_inches(9, 8)
    for axes, (cells, work) in zip(canvas.subplots(3, 2).flat, panels):
        links = ["native/control", "staged", "lent"]
        ratio_panel(axes, results, pick(work, "native", cells), "native", links)


def transports(canvas: Any, results: Results) -> None:
    for axes, work in zip(canvas.subplots(1, 2), ("latency", "rate")):
        links = ["rc/control", "rd", "xrc", "ud", *PEERS]
        ratio_panel(axes, results, pick(work, "rc", cells_of(*SIZES)), "rc", links)
        log_y(axes, 2)


def footprint(canvas: Any, results: Results) -> None:
    panels = (("pinned", MIB, "Pinned memory, MiB"), ("queue_pairs", 1, "Kernel queue pairs"))
    for axes, (what, unit, title) in zip(canvas.subplots(1, 2), panels):
        for experiment in FOOTPRINTS:
            found = ((cell.number, results.footprint(cell, what)) for cell in cells_of(experiment))
            draw(axes, experiment.links[0], [(x, y / unit, 0, 0) for x, y in found if y])
        axes.set_title(title, size=10)
        axes.set_xlabel("peers")
        axes.grid(alpha=0.25)


def write_plots(results: Results, folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    for plot in (srq, transports, footprint):
        canvas = Canvas(figsize=(9, 3.6), layout="constrained")
        plot(canvas, results)
        lines = {line.get_label(): line for axes in canvas.axes for line in axes.get_lines()}
        named = {label: line for label, line in lines.items() if label in STYLES}
        if named:
            canvas.axes[1].legend(
                named.values(), named, loc="upper left", bbox_to_anchor=(1, 1), frameon=False
            )
            canvas.savefig(folder / f"{plot.__name__}.png", dpi=90)
