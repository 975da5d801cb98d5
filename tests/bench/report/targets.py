"""The project's targets, each with the measurements that decide it."""

from dataclasses import dataclass

from experiments import (
    BUSY,
    CROWDS,
    GAPS,
    KIB,
    LARGE,
    MEDIUM,
    MIB,
    PEERS,
    RANK_LINKS,
    RANKS,
    RD_FREE,
    RD_STOCK,
    ROOMY,
    SIZES,
    SMALL,
    STANDBYS,
    STEADY,
    STOCKS,
    UNCONFINED,
    Cell,
    cells_of,
)
from results import Figure, Results, number

NOT_MEASURED = ("", "", "not measured")


def size_name(size: int) -> str:
    unit, name = next(each for each in ((MIB, "MiB"), (KIB, "KiB"), (1, "B")) if size >= each[0])
    return f"{size // unit} {name}"


def verdict(met: bool) -> str:
    return "met" if met else "**missed**"


@dataclass(frozen=True)
class Target:
    name: str
    title: str

    def needs(self) -> list[Cell]:
        return []

    def goal(self) -> str:
        raise NotImplementedError

    def judge(self, results: Results) -> tuple[str, str, str]:
        """The figure, its control and the verdict."""
        raise NotImplementedError


@dataclass(frozen=True)
class Count(Target):
    """The highest instruction count among the rows that begin with `rows`."""

    rows: str
    limit: float

    def goal(self) -> str:
        return f"≤ {self.limit:g}"

    def reduce(self, counts: list[float]) -> float:
        return max(counts)

    def judge(self, results: Results) -> tuple[str, str, str]:
        counts = [count for row, count in results.instructions.items() if row.startswith(self.rows)]
        if not counts:
            return NOT_MEASURED
        figure = self.reduce(counts)
        return (
            f"{figure:.3g}" if figure < 1000 else number(figure),
            "",
            verdict(figure <= self.limit),
        )


class Growth(Count):
    def reduce(self, counts: list[float]) -> float:
        return max(counts) / min(counts)


@dataclass(frozen=True)
class Ratio(Target):
    """The worst ratio of any cell to any baseline. Latencies must stay below the limit."""

    cells: list[Cell]
    baselines: tuple[str, ...]
    limit: float

    @property
    def sign(self) -> int:
        return -1 if self.cells[0].work == "latency" else 1

    @property
    def control(self) -> str:
        return self.baselines[0] if self.baselines[0] in ("native", "rd") else "rc"

    def needs(self) -> list[Cell]:
        links = (*self.baselines, self.control, f"{self.control}/control")
        return self.cells + [cell.on(link) for cell in self.cells for link in links]

    def goal(self) -> str:
        return f"{'≥' if self.sign > 0 else '≤'} {self.limit:.2f}"

    def meets(self, value: float) -> bool:
        return self.sign * value >= self.sign * self.limit

    def judge(self, results: Results) -> tuple[str, str, str]:
        cases = [(cell, baseline) for cell in self.cells for baseline in self.baselines]
        found = [(ratio, *case) for case in cases if (ratio := results.ratio(*case))]
        if not found:
            return NOT_MEASURED
        worst, cell, baseline = min(found, key=lambda each: self.sign * each[0].value)
        figure = str(worst)
        if len(self.cells) > 1:
            figure += f" at {size_name(cell.number)}"
        if len(self.cells) > 1 and cell.experiment.connections > 1:
            figure += f" on {cell.experiment.connections:,} connections"
        if len(self.baselines) > 1:
            figure += f" of `{baseline}`"

        met = sum(self.meets(ratio.value) for ratio, _, _ in found)
        words = verdict(met == len(found))
        if 0 < met < len(found):
            words += f" in {len(found) - met} of {len(found)} cases"
        if self.meets(worst.low) != self.meets(worst.high):
            words += ", within the spread"
        if len(found) < len(cases):
            words += f"; {len(cases) - len(found)} of {len(cases)} cases not measured"
        control = results.ratio(cell.on(f"{self.control}/control"), self.control)
        return figure, str(control or ""), words


def rank(link: str, peers: int) -> Cell:
    return Cell(RANKS[RANK_LINKS.index(link)], "crowd", peers, link)


@dataclass(frozen=True)
class Pinned(Target):
    """The most that an RD process has pinned after traffic, less the program's own buffers."""

    limit: float

    def needs(self) -> list[Cell]:
        return [rank("rd", peers) for peers in (64, 1024)]

    def goal(self) -> str:
        return f"≤ {self.limit:g} MiB"

    def judge(self, results: Results) -> tuple[str, str, str]:
        cells = self.needs()
        own = cells[0].experiment.capacity * cells[0].experiment.receives
        found = [(pinned - own) / MIB for c in cells if (pinned := results.footprint(c, "pinned"))]
        if len(found) < len(cells):
            return NOT_MEASURED
        return ", ".join(f"{each:.1f}" for each in found), "", verdict(max(found) <= self.limit)


@dataclass(frozen=True)
class PastThePool(Target):
    """All-to-all with 256 peers, against the faster of a full pool and one with room for all."""

    pattern: str
    limit: float

    def needs(self) -> list[Cell]:
        return [rank(*case) for case in (("rd", 256), ("rd", 64), (ROOMY, 256))]

    def goal(self) -> str:
        return f"≥ {self.limit:.2f}"

    def judge(self, results: Results) -> tuple[str, str, str]:
        rates = [rate for cell in self.needs() if (rate := results.crowd_rate(cell, self.pattern))]
        if len(rates) < len(self.needs()):
            return NOT_MEASURED
        inside = max(rate.value for rate in rates[1:])
        ratio = Figure(*(each / inside for each in rates[0]))
        return str(ratio), "", verdict(ratio.value >= self.limit)


@dataclass(frozen=True)
class Gap(Target):
    """The longest that a stream stood still in any run, in seconds."""

    limit: float

    def needs(self) -> list[Cell]:
        return cells_of(*GAPS)

    def goal(self) -> str:
        return f"≤ {self.limit:g} s"

    def judge(self, results: Results) -> tuple[str, str, str]:
        runs = [results.complete(cell) for cell in self.needs()]
        if not all(runs):
            return NOT_MEASURED
        longest = max(gap for run in runs for gap in run) / 1000
        return number(longest), "", verdict(longest <= self.limit)


class Locks(Target):
    def goal(self) -> str:
        return "no shared lock"

    def judge(self, results: Results) -> tuple[str, str, str]:
        if len(results.locks) < 2:
            return NOT_MEASURED
        figure, control = (
            f"held up at stop {stops:,}" if stuck else f"free at all {stops:,} stops"
            for stops, stuck in (results.locks["separate"], results.locks["shared"])
        )
        return figure, control, verdict(results.locks["shared"][1] > results.locks["separate"][1])


def pick(work: str, link: str, cells: list[Cell]) -> list[Cell]:
    return [cell for cell in cells if (cell.work, cell.link) == (work, link)]


def srq_cells(work: str) -> list[Cell]:
    staged = pick(work, "staged", cells_of(*SIZES, *CROWDS))
    return [cell for cell in staged if cell.number <= 64 * KIB] + [Cell(LARGE, work, MIB, "lent")]


HOT = [Cell(crowd, "hot", 64, "staged") for crowd in CROWDS if crowd.connections == 256]
HOT_AND_BUSY = [Cell(BUSY, "hot", 64, "staged")]
HOT_AND_FREE = [Cell(UNCONFINED, "hot", 64, "staged")]
STOCK, STOCK_FREE = ([Cell(each, "rate", 64, "staged")] for each in STOCKS)
RD_LATENCY = pick("latency", "rd", cells_of(*STEADY, MEDIUM))
RD_RATE = [Cell(SMALL, "rate", 64, "rd")]
RD_RATE_FREE, RD_RATE_STOCK = ([Cell(each, "rate", 64, "rd")] for each in (RD_FREE, RD_STOCK))
RD_BANDWIDTH = pick("rate", "rd", cells_of(*STEADY, MEDIUM, LARGE))
XRC = cells_of(*STEADY, MEDIUM, LARGE) + [Cell(SMALL, "rate", size, "xrc") for size in (8, 64)]
IDLE_LATENCY, IDLE_RATE = ([Cell(each, *each.works[0], "standby")] for each in STANDBYS)

TARGETS = (
    Count("untouched", "Nothing emulated: instructions added", "untouched.", 0),
    Count("plain", "Plain queue beside emulated ones: instructions per call", "plain.", 15),
    Count("empty-poll", "Empty poll, 1 to 4,096 connections: instructions", "empty_poll.", 40),
    Count("srq-instructions", "SRQ: instructions per message", "srq.single.", 150),
    Growth("srq-growth", "The same, most ÷ least, 1 to 4,096 connections", "srq.single.", 1.1),
    Ratio("srq-rate", "SRQ ÷ native: rate", srq_cells("rate"), ("native",), 0.95),
    Ratio("srq-latency", "SRQ ÷ native: latency", srq_cells("latency"), ("native",), 1.05),
    Ratio("srq-hot", "SRQ ÷ native: rate, one hot sender among 256", HOT, ("native",), 0.90),
    Ratio("srq-hot-busy", "The same, with a busy receiver", HOT_AND_BUSY, ("native",), 0.90),
    Ratio("srq-hot-free", "The same, threads unconfined", HOT_AND_FREE, ("native",), 0.90),
    Ratio("srq-stock", "SRQ ÷ native: `ib_send_bw -s 64 -q 16`", STOCK, ("native",), 0.95),
    Ratio("srq-stock-free", "The same, threads unconfined", STOCK_FREE, ("native",), 0.95),
    Count("qp-ex", "`ibv_wr_*`: instructions per request, 16 to a batch", "qp_ex.batch16", 25),
    Count("qp-ex-single", "The same, alone in its batch", "qp_ex.single", 25),
    Count("cq-ex", "`ibv_cq_ex`: instructions per completion, 16 to a batch", "cq_ex.batch16", 25),
    Count("cq-ex-single", "The same, alone in its batch", "cq_ex.single", 25),
    Count("rd-instructions", "RD: instructions per message in a ping-pong", "rd.pingpong", 500),
    Count("rd-single", "The same, one way and one at a time", "rd.single", 400),
    Ratio("rd-latency", "RD ÷ RC: latency, up to 64 KiB", RD_LATENCY, ("rc",), 1.10),
    Ratio("rd-latency-peers", "RD ÷ the fastest peer: latency", RD_LATENCY, PEERS, 1),
    Ratio("rd-rate", "RD ÷ RC: rate at 64 B", RD_RATE, ("rc",), 3),
    Ratio("rd-rate-free", "The same, threads unconfined", RD_RATE_FREE, ("rc",), 3),
    Ratio("rd-stock-free", "The same, by `ib_send_bw -c UD`", RD_RATE_STOCK, ("rc",), 3),
    Ratio("rd-peers", "RD ÷ the fastest peer: rate at 64 B", RD_RATE, ("ud", *PEERS), 1),
    Ratio("rd-bandwidth", "RD ÷ RC: rate, 4 KiB to 1 MiB", RD_BANDWIDTH, ("rc",), 0.95),
    Pinned("rd-pinned", "RD: pinned by the plugin, with 64 and 1,024 peers", 4),
    PastThePool("rd-past-pool", "RD: all-to-all, 4 × `pool_size` ÷ inside", "all-to-all", 0.5),
    PastThePool("rd-past-pool-free", "The same, threads unconfined", "all-to-all-free", 0.5),
    Ratio("xrc-rate", "XRC ÷ RC: rate", pick("rate", "xrc", XRC), ("rc",), 0.95),
    Ratio("xrc-latency", "XRC ÷ RC: latency", pick("latency", "xrc", XRC), ("rc",), 1.10),
    Ratio(
        "standby-latency", "RD with an idle standby ÷ without: latency", IDLE_LATENCY, ("rd",), 1.02
    ),
    Ratio("standby-rate", "The same: rate", IDLE_RATE, ("rd",), 0.98),
    Gap("standby-gap", "The longest gap in a stream whose link fails", 3),
    Locks("locks", "Threads on separate SRQs and CQs"),
)
