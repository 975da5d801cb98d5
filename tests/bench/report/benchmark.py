"""Builds an optimised plugin, measures it, and writes tables and plots to build-bench/results.

With no ROW everything is run, in one boot of the guest. Settings in VERBSHIM_* variables are
passed on. A missed target is a result; only a measurement that fails gives exit status 1.
"""

import argparse
import dataclasses
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from fnmatch import fnmatch
from pathlib import Path

import tables
from experiments import (
    BUSY,
    CROWDS,
    EXPERIMENTS,
    FOOTPRINTS,
    LOSS,
    RANKS,
    SIZES,
    SMALL,
    STEADY,
    STOCKS,
    UNCONFINED,
    Cell,
    Effort,
    cells_of,
    script,
)
from results import Results
from targets import TARGETS, Count, Locks, Target

SOURCE = Path(__file__).resolve().parents[3]
MANUAL = SOURCE / "docs/performance.md"
EXTRA_ROWS = {
    **{each.name: cells_of(each) for each in (*SIZES, *CROWDS, BUSY, UNCONFINED, *STOCKS, LOSS)},
    "footprint": cells_of(*FOOTPRINTS),
    **{each.name: cells_of(each) for each in (*STEADY, *RANKS)},
    # Every kind of link once, for the test of the benchmark itself.
    "smoke": [cell for cell in cells_of(SMALL) if cell.number == 64]
    + cells_of(FOOTPRINTS[0])[:2]
    + cells_of(RANKS[1])[:1]
    + cells_of(STOCKS[0])[-1:],
}


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def parse() -> argparse.Namespace:
    names = [target.name for target in TARGETS] + list(EXTRA_ROWS)
    parser = argparse.ArgumentParser("scripts/bench", description=__doc__)
    add = parser.add_argument
    add("rows", nargs="*", metavar="ROW", help=f"a pattern such as 'rd-*' for: {', '.join(names)}")
    add("--device", help="use this machine's RoCE adapter instead of the guest")
    add("--peer-device", help="the adapter of the receiving end (default: the same)")
    add("--gid", type=int, default=1, help="the adapters' RoCE v2 GID index (default: 1)")
    add("--runs", type=positive, default=5, help="runs of each case (default: 5)")
    add("--case-ms", type=positive, default=3000, help="time for each case (default: 3000)")
    add("--slice-ms", type=positive, default=150, help="length of a slice (default: 150)")
    add("--docs", action="store_true", help="also rewrite the figures in docs/performance.md")
    add("--reuse", action="store_true", help="measure nothing, and report the last results again")
    add("--build", type=Path, default=SOURCE / "build-bench", help=argparse.SUPPRESS)
    add("--check-usage", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    for pattern in arguments.rows:
        if not any(fnmatch(name, pattern) for name in names):
            parser.error(f"no row is named like '{pattern}'; there are: {', '.join(names)}")
    if arguments.docs and (arguments.rows or arguments.runs < 5):
        parser.error("--docs needs every row, and five runs or more")
    if arguments.peer_device and not arguments.device:
        parser.error("--peer-device needs --device")
    for device in (arguments.device, arguments.peer_device):
        if device and not Path("/sys/class/infiniband", device).is_dir():
            parser.error(f"this machine has no RDMA device '{device}'")
    if arguments.reuse and not (arguments.build / "results/about.json").exists():
        parser.error("there are no results to reuse")
    return arguments


def choose(arguments: argparse.Namespace) -> tuple[list[Target], list[Cell]]:
    def chosen(name: str) -> bool:
        return any(fnmatch(name, pattern) for pattern in arguments.rows or ["*"])

    def can_run(cell: Cell) -> bool:
        return not (arguments.device and cell.experiment.needs_guest)

    targets = [each for each in TARGETS if chosen(each.name) and all(map(can_run, each.needs()))]
    if arguments.device:
        targets = [each for each in targets if not each.name.endswith("-free")]
    cells = [cell for target in targets for cell in target.needs()]
    cells += [cell for name, extra in EXTRA_ROWS.items() if chosen(name) for cell in extra]
    return targets, list(filter(can_run, cells if arguments.rows else cells_of(*EXPERIMENTS)))


def describe(arguments: argparse.Namespace, settings: dict[str, str]) -> dict[str, str]:
    def version(package: str) -> str:
        return subprocess.getoutput(f"pkg-config --modversion {package}")

    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    cpu = model[1] if model else os.uname().machine
    devices = " to ".join(filter(None, (arguments.device, arguments.peer_device)))
    return {
        "Device": devices or "Soft-RoCE, in a two-CPU QEMU guest without hardware virtualisation",
        "Host": f"{cpu}, {os.cpu_count()} CPUs",
        "Peers": f"libfabric {version('libfabric')}, UCX {version('ucx')}",
        "Settings": " ".join(f"`{key}={value}`" for key, value in settings.items()) or "defaults",
    }


def measure(
    arguments: argparse.Namespace, targets: list[Target], cells: list[Cell], out: Path
) -> None:
    build = arguments.build.resolve()
    paths = json.loads((build / "tests/bench/paths.json").read_text())
    settings = {key: value for key, value in os.environ.items() if key.startswith("VERBSHIM_")}
    effort = Effort(arguments.runs, arguments.case_ms, arguments.slice_ms)
    shutil.rmtree(out, ignore_errors=True)
    out.mkdir()
    (out / "about.json").write_text(json.dumps(describe(arguments, settings)))
    (out / "effort.json").write_text(json.dumps(dataclasses.asdict(effort)))

    def run(words: list[str], output: str, **environment: str) -> None:
        with (out / output).open("w") as file:
            subprocess.run(words, stdout=file, env=os.environ | environment, check=False)

    if any(isinstance(target, Count) for target in targets):
        print("instructions", flush=True)
        counter = str(SOURCE / "tests/bench/instructions/count.py")
        run([counter, "--no-make", f"--build={build}"], "instructions.txt")
    if any(isinstance(target, Locks) for target in targets):
        print("locks", flush=True)
        preload = f"{paths['device']}:{paths['plugin']}"
        run(
            [paths["locks"]],
            "locks.csv",
            LD_PRELOAD=preload,
            VERBSHIM_CONFIG=os.devnull,
            TEST_DEVICE="sim0",
        )
    if not cells:
        return

    device = arguments.device or "rxe0"
    environment = settings | {
        # Each link turns on the one emulation that it needs, so the peers get the bare device.
        **{f"VERBSHIM_{feature}": "off" for feature in ("SRQ", "XRC", "RD")},
        **{
            name: str(arguments.gid)
            for name in ("TEST_GID_INDEX", "UCX_IB_GID_INDEX", "FI_VERBS_GID_IDX")
        },
        "VERBSHIM_CONFIG": os.devnull,
        "LD_PRELOAD": paths["plugin"],
        "TEST_DEVICE": device,
        "TEST_PEER_DEVICE": arguments.peer_device or device,
    }
    program = build / "tests/bench/bench_traffic"
    text = script(program, cells, effort, environment, in_guest=not arguments.device)
    (out / "run.sh").write_text(text)
    if arguments.device:
        subprocess.run(["bash", out / "run.sh"], env=os.environ | {"OUT": str(out)}, check=False)
    else:
        library = shlex.quote(str(SOURCE / "tests/vm/guest/lib.sh"))
        guest = {"RDMA_VM_OUT": str(out), "GUEST_BUILD": str(build)}
        subprocess.run(
            [SOURCE / "tests/vm/rdma-vm", f"source {library}; source $OUT/run.sh"],
            env={"RDMA_VM_TIMEOUT": "7200", "RDMA_VM_MEM": "12288"} | dict(os.environ) | guest,
            check=False,
        )


def rewrite_manual(sections: dict[str, str]) -> None:
    text = MANUAL.read_text()
    for name, body in sections.items():
        before, begin, rest = text.partition(f"<!-- begin {name} -->\n")
        _, end, after = rest.partition(f"<!-- end {name} -->")
        if not end:
            sys.exit(f"bench: {MANUAL} lacks the markers for '{name}'")
        text = f"{before}{begin}{body or 'Not measured.'}\n{end}{after}"
    MANUAL.write_text(text)


def main() -> int:
    arguments = parse()
    if arguments.check_usage:
        return 0
    targets, cells = choose(arguments)
    out = arguments.build.resolve() / "results"
    if not arguments.reuse:
        measure(arguments, targets, cells, out)

    # Late, so that --help works before matplotlib is installed.
    from plots import write_plots

    results = Results(out)
    sections = tables.sections(results, targets)
    report = "".join(f"## {name}\n\n{body}\n\n" for name, body in sections.items() if body)
    (out / "results.md").write_text(report)
    write_plots(results, out)
    print(f"\n{report}Tables, plots and raw figures are in {out}")
    if arguments.docs:
        rewrite_manual(sections)
        write_plots(results, MANUAL.with_suffix(""))

    failed = {f"{cell.link} in {cell.experiment.name}" for cell in cells if results.lacks(cell)}
    failed |= {target.name for target in targets if not target.judge(results)[0]}
    if failed:
        print(f"bench: no figure for: {', '.join(sorted(failed))}", file=sys.stderr)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
