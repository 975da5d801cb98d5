"""Markdown for the results. Each section has a pair of markers in the manual."""

from collections.abc import Iterable, Sequence

from experiments import (
    BUSY,
    CROWDS,
    EXPERIMENTS,
    FAULTS,
    FOOTPRINTS,
    GAPS,
    LOSS,
    MIB,
    PEER_COUNTS,
    PEERS,
    RANK_COUNTS,
    RANK_LINKS,
    RANKS,
    RD_FREE,
    RD_STOCK,
    SIZES,
    STEADY,
    STOCKS,
    UNCONFINED,
    Cell,
    Experiment,
)
from results import Results, number
from targets import Target, size_name

WORK_NAMES = {"latency": "latency", "delay": "mean latency", "rate": "rate", "hot": "rate, hot"}


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    body = list(rows)
    lines = [header, ["---"] * len(header), *body] if body else []
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def ratios(
    results: Results, experiments: Iterable[Experiment], baseline: str, links: Sequence[str]
) -> str:
    cells = [
        Cell(experiment, work, size, baseline)
        for experiment in experiments
        for work, size in experiment.works
    ]
    rows = []
    for cell in sorted(cells, key=lambda each: list(WORK_NAMES).index(each.work)):
        base = results.figure(cell)
        if base is None:
            continue
        case = f"{WORK_NAMES[cell.work]}, {size_name(cell.number)}"
        if cell.experiment.connections > 1:
            case += f" × {cell.experiment.connections:,}"
        if cell.experiment in (BUSY, UNCONFINED, *STOCKS, RD_FREE, RD_STOCK):
            case = f"{cell.experiment.name}: {case}"
        unit = " µs" if cell.work in ("latency", "delay") else "/s"
        figures = (str(results.ratio(cell.on(link), baseline) or "") for link in links)
        rows.append([case, number(base.value) + unit, *figures])
    names = ("Control" if link.endswith("/control") else f"`{link}`" for link in links)
    return table(["Case", f"`{baseline}`", *names], rows)


def weight(results: Results, cell: Cell) -> str:
    pinned, pairs = (results.footprint(cell, what) for what in ("pinned", "queue_pairs"))
    return "" if pinned is None or pairs is None else f"{pinned / MIB:.1f} / {pairs:,.0f}"


def ranks(results: Results) -> str:
    def entry(what: str, cell: Cell) -> str:
        if what == "MiB pinned / queue pairs":
            return weight(results, cell)
        if what == "first round trip, µs":
            first = results.footprint(cell, "first")
            return "" if first is None else number(first)
        rate = results.crowd_rate(cell, what)
        return number(rate.value) if rate else ""

    cases = ["all-to-all", "all-to-all-free", "incast", "incast-free"]
    rows = [
        [
            what,
            f"{count:,}",
            *(entry(what, Cell(each, "crowd", count, *each.links)) for each in RANKS),
        ]
        for what in (*cases, "first round trip, µs", "MiB pinned / queue pairs")
        for count in RANK_COUNTS
    ]
    header = ["Case", "Peers", *(f"`{link}`" for link in RANK_LINKS)]
    return table(header, (row for row in rows if any(row[2:])))


def footprints(results: Results) -> str:
    rows = [
        [
            str(count),
            *(weight(results, Cell(each, "peers", count, each.links[0])) for each in FOOTPRINTS),
        ]
        for count in PEER_COUNTS
    ]
    header = ["Peers", *(f"`{each.links[0]}`" for each in FOOTPRINTS)]
    return table(header, (row for row in rows if any(row[1:])))


def gaps(results: Results) -> str:
    rows = [
        [
            f"{each.works[0][1]:,} B",
            *(str(results.figure(Cell(each, *each.works[0], fault)) or "") for fault in FAULTS),
        ]
        for each in GAPS
    ]
    header = ["Messages", "100% loss", "Link down", "`rdma link delete`"]
    return table(header, (row for row in rows if any(row[1:])))


def machine(results: Results) -> str:
    effort = results.effort
    facts = results.about | {
        "Kernel": results.read("kernel").strip(),
        "Runs": f"{effort.runs} of each case, in slices of {effort.slice_ms} ms",
        "Rounds": ", ".join(
            f"{each.name} {results.rounds(each)}" for each in EXPERIMENTS if results.rounds(each)
        ),
        "Packets dropped in the loss runs": results.read("dropped").strip(),
    }
    return "\n".join(f"- {name}: {fact}" for name, fact in facts.items() if fact)


def sections(results: Results, targets: Iterable[Target]) -> dict[str, str]:
    others = ["rc/control", "rd", "xrc"]
    return {
        "targets": table(
            ["Row", "What", "Target", "Figure", "Control", "Verdict"],
            ([f"`{each.name}`", each.title, each.goal(), *each.judge(results)] for each in targets),
        ),
        "machine": machine(results),
        "instructions": table(
            ["Row", "Instructions"],
            ([f"`{row}`", f"{count:.0f}"] for row, count in results.instructions.items()),
        ),
        "srq": ratios(results, SIZES + CROWDS, "native", ["native/control", "staged", "lent"]),
        "busy": ratios(
            results, [BUSY, UNCONFINED, *STOCKS], "native", ["native/control", "staged"]
        ),
        "transports": ratios(results, SIZES, "rc", [*others, "ud", *PEERS]),
        "steady": ratios(results, STEADY, "rc", [*others, *PEERS]),
        "free": ratios(results, [RD_FREE, RD_STOCK], "rc", ["rc/control", "rd"]),
        "ranks": ranks(results),
        "loss": ratios(results, [LOSS], "rc", [*others, *PEERS]),
        "gaps": gaps(results),
        "footprint": footprints(results),
    }
