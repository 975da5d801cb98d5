"""What is measured, and the shell script that measures it."""

import shlex
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

KIB = 1 << 10
MIB = 1 << 20
PEERS = ("rxm", "rxd", "ucx")
SRQS = ("native", "native/control", "staged")
OTHERS = ("rc", "rc/control", "rd", "xrc", *PEERS)
PEER_COUNTS = (1, 4, 16, 64, 80)
FOOTPRINT_LINKS = ("rc", "native", "staged", "rd", "xrc", "rxm")
RANK_COUNTS = (16, 64, 256, 1024)
ROOMY = "rd/roomy"  # With a pool that has a connection for every peer.
RANK_LINKS = ("rc", "rd", ROOMY, "xrc", "rxm", "ucx")
FOOTPRINT_BUFFER = 2 * KIB
SET_UP_SECONDS = 400
# Masks of the CPUs that Soft-RoCE's kernel threads may use.
SENDERS_CPU, RECEIVERS_CPU, ANY_CPU = 1, 2, 3
STOCK_SCRIPT = Path(__file__).resolve().parents[1] / "stock_send_bw.sh"
GAP_SCRIPT = STOCK_SCRIPT.with_name("failover_gap.sh")
FAULTS = ("loss", "down", "delete")

# Soft-RoCE needs these with or without the plugin: UCX's UD hangs, and rxm's CQ is too large.
PEER_SETTINGS = {
    "UCX_UD_VERBS_ETH_DGID_CHECK": "n",
    "FI_UNIVERSE_SIZE": "4",
    "FI_OFI_RXM_MSG_RX_SIZE": "128",
    "FI_OFI_RXM_MSG_TX_SIZE": "128",
}


@dataclass(frozen=True)
class Experiment:
    """One pair of processes, in which every link takes turns at every work."""

    name: str
    links: tuple[str, ...]
    works: tuple[tuple[str, int], ...]
    capacity: int = 4 * KIB
    window: int = 128
    receives: int = 256
    connections: int = 1
    lossy: bool = False
    kernel_cpus: int = SENDERS_CPU
    stock: bool = False  # Measured by ib_send_bw.

    @property
    def is_timed(self) -> bool:
        return self.works[0][0] not in ("peers", "crowd")

    @property
    def needs_guest(self) -> bool:
        """An adapter bypasses the kernel: netem cannot drop its packets, and it takes no CPU."""
        is_special = self.lossy or self.stock or "standby" in self.links
        return is_special or self.kernel_cpus != SENDERS_CPU


class Cell(NamedTuple):
    experiment: Experiment
    work: str
    number: int
    link: str

    def on(self, link: str) -> "Cell":
        return self._replace(link=link)


def timed(*sizes: int) -> tuple[tuple[str, int], ...]:
    return tuple((work, size) for work in ("latency", "rate") for size in sizes)


SMALL = Experiment("small", (*SRQS, "ud", *OTHERS), timed(8, 64, 4 * KIB))
MEDIUM = Experiment("medium", SRQS + OTHERS, timed(64 * KIB), 64 * KIB, window=16, receives=64)
LARGE = Experiment("large", (*SRQS, "lent", *OTHERS), timed(MIB), MIB, window=4, receives=16)
SIZES = (SMALL, MEDIUM, LARGE)
CROWDS = tuple(
    Experiment(
        f"connections-{n}", SRQS, (*timed(64), ("rate", 4 * KIB), ("hot", 64)), connections=n
    )
    for n in (16, 256, 1024)
)
BUSY, UNCONFINED = (
    Experiment(name, SRQS, (("rate", 64), ("hot", 64)), connections=256, kernel_cpus=cpus)
    for name, cpus in (("busy-receiver", RECEIVERS_CPU), ("unconfined", ANY_CPU))
)
STOCKS = tuple(
    Experiment(name, SRQS, (("rate", 64),), connections=16, kernel_cpus=cpus, stock=True)
    for name, cpus in (("stock", SENDERS_CPU), ("stock-unconfined", ANY_CPU))
)
# In SMALL each link's traffic changes its kind twice a round, and RD and XRC their connections.
STEADY = tuple(
    Experiment(f"steady-{work}", OTHERS, tuple((work, size) for size in sizes))
    for work, sizes in (("latency", (8, 64, 4 * KIB)), ("rate", (4 * KIB,)))
)
RDS = ("rc", "rc/control", "rd")
RD_FREE, RD_STOCK = (
    Experiment(name, RDS, (("rate", 64),), kernel_cpus=ANY_CPU, stock=stock)
    for name, stock in (("rd-unconfined", False), ("rd-stock-unconfined", True))
)
STANDBYS = tuple(
    Experiment(f"standby-idle-{work}", ("rd", "rd/control", "standby"), ((work, 64),))
    for work in ("latency", "rate")
)
GAPS = tuple(
    Experiment(f"gap-{size}", FAULTS, (("gap", size),), kernel_cpus=ANY_CPU)
    for size in (64, 100_000)
)
LOSS = Experiment("loss", OTHERS, (("delay", 64), ("rate", 64)), lossy=True)
FOOTPRINTS = tuple(
    Experiment(
        f"footprint-{link}",
        (link,),
        tuple(("peers", count) for count in PEER_COUNTS),
        FOOTPRINT_BUFFER,
        receives=128,
    )
    for link in FOOTPRINT_LINKS
)
# UCX 1.13 aborts with more than 300 workers in one process.
RANKS = tuple(
    Experiment(
        f"ranks-{link.replace('/', '-')}",
        (link,),
        tuple(("crowd", count) for count in RANK_COUNTS if link != "ucx" or count <= 256),
        FOOTPRINT_BUFFER,
        receives=128,
    )
    for link in RANK_LINKS
)
EXPERIMENTS = (
    *(*SIZES, *CROWDS, BUSY, UNCONFINED, *STOCKS, *STEADY, RD_FREE, RD_STOCK, LOSS),
    *(*FOOTPRINTS, *RANKS, *STANDBYS, *GAPS),
)


def cells_of(*experiments: Experiment) -> list[Cell]:
    return [
        Cell(experiment, work, number, link)
        for experiment in experiments
        for work, number in experiment.works
        for link in experiment.links
    ]


@dataclass(frozen=True)
class Effort:
    runs: int
    case_ms: int  # For each link at each work.
    slice_ms: int


def command(
    program: Path, experiment: Experiment, cells: set[Cell], effort: Effort, in_guest: bool
) -> list[str]:
    chosen = [cell for cell in cells_of(experiment) if cell in cells]
    if experiment in GAPS:
        faults = (cell.link for cell in chosen)
        return [str(GAP_SCRIPT), str(effort.runs), str(chosen[0].number), *faults]
    if experiment.stock:
        # A round is one whole run of the program, and such runs vary more than slices do.
        rounds = effort.runs * max(effort.case_ms // 1000, 1)
        shape = (rounds, chosen[0].number, experiment.connections)
        return [str(STOCK_SCRIPT), *map(str, shape), *(cell.link for cell in chosen)]
    links = dict.fromkeys(f"--link={cell.link}" for cell in chosen)
    works = dict.fromkeys(f"--{cell.work}={cell.number}" for cell in chosen)
    total_ms = effort.case_ms * len(links) * len(works)
    if experiment in STANDBYS:
        total_ms *= 5  # The target is as small as the usual spread.
    # Under loss a slice must be long beside a retransmission time-out.
    slice_ms = effort.slice_ms * (3 if experiment.lossy else 1)
    limit = 2 * total_ms // 1000 + SET_UP_SECONDS
    words = ["timeout", "--verbose", str(limit), str(program), *links, *works]
    words += [f"--rounds={effort.runs}", f"--total={total_ms}", f"--slice={slice_ms}"]
    for name in ("capacity", "window", "receives", "connections"):
        words.append(f"--{name}={getattr(experiment, name)}")
    if experiment.lossy:
        return ["env", "TEST_DEVICE=rxa", "TEST_PEER_DEVICE=rxb", *words]
    if not experiment.is_timed:
        # rxm sizes its CQ by the universe, and stalls with more peers than that.
        settings = [f"FI_UNIVERSE_SIZE={experiment.works[-1][1]}"]
        settings.append(f"FI_OFI_RXM_BUFFER_SIZE={FOOTPRINT_BUFFER}")
        if experiment in RANKS:
            # With longer queues that CQ would be too long for Soft-RoCE.
            settings += [f"FI_OFI_RXM_MSG_{queue}_SIZE=15" for queue in ("RX", "TX")]
            words += [f"--free-cpus={ANY_CPU}"] if in_guest else []
        if ROOMY in experiment.links:
            settings.append(f"VERBSHIM_POOL_SIZE={2 * max(RANK_COUNTS)}")
        return ["env", *settings, *words]
    return words


def script(
    program: Path,
    cells: Iterable[Cell],
    effort: Effort,
    environment: dict[str, str],
    in_guest: bool,
) -> str:
    """Leaves NAME.csv and NAME.log for each experiment in $OUT."""
    wanted = set(cells)
    settings = shlex.join(f"{key}={value}" for key, value in (PEER_SETTINGS | environment).items())
    lines = ['uname -r >"$OUT/kernel"']
    for experiment in EXPERIMENTS:
        if wanted.isdisjoint(cells_of(experiment)):
            continue
        name = experiment.name
        words = shlex.join(command(program, experiment, wanted, effort, in_guest))
        run = [f'env {settings} {words} >"$OUT/{name}.csv" 2>"$OUT/{name}.log"']
        if in_guest:
            run.insert(0, f"echo {experiment.kernel_cpus} >/sys/devices/virtual/workqueue/cpumask")
        if experiment in STANDBYS:
            run.insert(0, "two_devices")
        if experiment.lossy:
            run = ["impair_link loss 1%", *run, 'dropped_packets >"$OUT/dropped"', "restore_link"]
        lines += [f'echo "[$SECONDS s] {name}"', *run, f'head "$OUT/{name}.log"']
    return "\n".join(lines) + "\n"
