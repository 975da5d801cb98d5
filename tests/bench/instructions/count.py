#!/usr/bin/env python3
"""Count the plugin's instructions per message or call, with callgrind on the simulated device.

A figure is the plugin's own code and the libraries that it calls, on the program's thread, as the
median of three windows of 1,024 messages of 64 bytes. The device's work is left out, and memcpy
is shown apart. Spinning on a lock that the background thread holds depends on the machine's speed,
and is left out too. Fails when a figure is more than 5% above the one in recorded.json.

rows:
  untouched.VERB  a plain queue in a context that emulates nothing, per call
  plain.VERB      a plain queue in a context that emulates an SRQ, per call
  empty_poll.N    a CQ whose SRQ has N connections, per call
  srq.single.N    poll one message and post one receive; N connections take turns
  srq.batch16.N   the same with 16 messages to each poll and 16 receives to each post
  qp_ex.single    ibv_wr_start, a send with one SGE, and ibv_wr_complete, all emulated
  qp_ex.batchN    the same with N sends to each batch, per send
  cq_ex.single    ibv_start_poll, ibv_wc_read_byte_len and ibv_end_poll, all emulated
  cq_ex.batchN    the same with N completions to each batch, per completion
  rd.single       both ends: post a send, then poll in turn until it has been received and has
                  completed, empty polls included; repost the receive
  rd.batchN       the same with N messages to each post
  rd.pingpong     both ends: post a send; one poll finds it and the previous send; repost
  rd_frames.*     the same as rd.*, for a sender that gets no raw connection
"""

import argparse
import json
import linecache
import os
import subprocess
import sys
import tempfile
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from pathlib import Path

RECORDED = Path(__file__).with_name("recorded.json")
TOLERANCE = 1.05
RETRIES = 2


@dataclass
class Window:
    row: str = ""
    units: int = 1
    copying: int = 0
    lines: Counter[tuple[str, int]] = field(default_factory=Counter)
    functions: Counter[str] = field(default_factory=Counter)

    @property
    def figure(self) -> float:
        return round(self.lines.total() / self.units, 1)


def read_dump(dump: Path, plugin: str, device: str) -> Window:
    window = Window()
    place: dict[str, str] = {}
    is_call = False
    for line in dump.read_text().splitlines():
        key, _, value = line.partition("=")
        if line.startswith("desc: Trigger: Client Request:"):
            window.row, units = line.split()[-2:]
            window.units = int(units)
        elif key in ("ob", "cob", "fn", "cfn"):
            place[key] = value
            if key == "fn":
                place["file"] = place.get("fl", "")
        elif key in ("fl", "fi", "fe"):
            place[key] = place["file"] = value
        elif key == "calls":
            is_call = True
        elif line[:1].isdigit():
            number, cost = (int(word) for word in f"{line} 0".split()[:2])
            callee = place.pop("cob", place["ob"]) if is_call else ""
            if place["ob"] == plugin and callee not in (plugin, device):
                if is_call and ("memcpy" in place["cfn"] or "memmove" in place["cfn"]):
                    window.copying += cost
                elif "Lock::wait" not in place["fn"]:
                    window.lines[place["file"], number] += cost
                    window.functions[place["cfn" if is_call else "fn"]] += cost
            is_call = False
    return window


def measure(build: Path, rows: list[str]) -> dict[str, Window]:
    paths = json.loads((build / "tests/bench/instructions/paths.json").read_text())
    plugin, device = (os.path.realpath(paths[name]) for name in ("plugin", "device"))
    # Depths follow the limit on locked memory, which differs between machines. These fit 8 MiB.
    settings = {
        "VERBSHIM_CONFIG": os.devnull,
        "VERBSHIM_SRQ_BUDGET": "2M",
        "VERBSHIM_POOL_SIZE": "8",
    }
    windows: dict[str, list[Window]] = defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        options = ["--instr-atstart=no", "--collect-atstart=no", "--compress-strings=no"]
        options += ["--compress-pos=no", f"--callgrind-out-file={folder}/dump"]
        subprocess.run(
            ["valgrind", "-q", "--tool=callgrind", *options, paths["load"], *rows],
            env={**settings, "PATH": os.environ["PATH"], "LD_PRELOAD": f"{device}:{plugin}"},
            check=True,
        )
        for dump in sorted(Path(folder).glob("dump.*"), key=lambda path: int(path.suffix[1:])):
            window = read_dump(dump, plugin, device)
            windows[window.row].append(window)
    return {
        row: sorted(each, key=lambda window: window.figure)[len(each) // 2]
        for row, each in windows.items()
        if row.startswith(tuple(rows or [""]))
    }


def print_profile(window: Window) -> None:
    for name, cost in window.functions.most_common():
        if cost >= window.units / 10:
            print(f"{cost / window.units:9.1f}  {name[:150]}")
    print()
    for (path, number), cost in sorted(window.lines.items()):
        if cost >= window.units / 10:
            where = f"{Path(path).name}:{number}"
            print(
                f"{cost / window.units:9.1f}  {where:28} {linecache.getline(path, number).strip()}"
            )
    print()


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("rows", nargs="*", help="beginnings of row names (default: all rows)")
    parser.add_argument("--build", type=Path, default=Path("build"), help="an optimised build")
    parser.add_argument("--no-make", action="store_true", help="do not bring the build up to date")
    parser.add_argument("--record", action="store_true", help="write the figures to recorded.json")
    parser.add_argument("--profile", action="store_true", help="show costs by function and line")
    arguments = parser.parse_args()
    if not (arguments.build / "tests/bench/instructions/paths.json").exists():
        parser.error(f"{arguments.build} is not a RelWithDebInfo or Release build with tests")
    if not arguments.no_make:
        subprocess.run(
            ["cmake", "--build", arguments.build, "--target", "instruction_load"],
            stdout=sys.stderr,
            check=True,
        )
    results = measure(arguments.build, arguments.rows)
    if not results:
        parser.error("no row begins like that")

    recorded: dict[str, float] = json.loads(RECORDED.read_text())
    if arguments.record:
        recorded |= {row: window.figure for row, window in results.items()}
        RECORDED.write_text(json.dumps(recorded, indent=2) + "\n")
    # On a busy machine the background thread steps in, which adds a few percent to some rows.
    for _ in range(RETRIES):
        grown = [
            row
            for row, window in results.items()
            if row in recorded and window.figure > recorded[row] * TOLERANCE
        ]
        again = measure(arguments.build, grown) if grown else {}
        for row in grown:
            results[row] = min(results[row], again[row], key=lambda window: window.figure)
    faults = [] if arguments.rows else [f"{row} is missing" for row in recorded.keys() - results]
    print(f"{'row':22}{'instructions':>13}{'recorded':>10}{'memcpy':>8}")
    for row, window in results.items():
        before = recorded.get(row, float("nan"))
        print(f"{row:22}{window.figure:13.1f}{before:10.1f}{window.copying / window.units:8.1f}")
        if arguments.profile:
            print_profile(window)
        if not window.figure <= before * TOLERANCE:
            faults.append(f"{row} is not within 5% of a recorded figure")
        if window.figure == 0 and before > 0:
            faults.append(f"{row} did not pass through the plugin")
    for fault in faults:
        print(fault, file=sys.stderr)
    return 1 if faults else 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except subprocess.CalledProcessError as error:
        sys.exit(f"{error.cmd[0]} failed with status {error.returncode}")
