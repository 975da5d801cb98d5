#!/usr/bin/env python3
"""Holds the manual's table of adapters to what `verbshim status` says on a model.

usage: status_test.py VERBSHIM ADAPTERS_PAGE
"""

import json
import os
import subprocess
import sys
from pathlib import Path

ROWS = {
    "irdma-roce": "irdma (E810), RoCE",
    "irdma-iwarp": "irdma (E810), iWARP",
    "erdma": "erdma",
    "mana": "mana",
    "ionic": "ionic",
}
WORDS = {"off": "absent"}


def cells(line: str) -> list[str]:
    return [cell.strip(" `¹²³⁴") for cell in line.strip("|").split("|")]


def status_of(verbshim: str) -> dict[str, dict[str, str]]:
    environment = {**os.environ, "VERBSHIM_RD": "prefer"}
    run = subprocess.run(
        [verbshim, "status", "--json"], env=environment, capture_output=True, check=False
    )
    device: dict[str, dict[str, str]] = json.loads(run.stdout)["devices"][0]
    return device


def main(verbshim: str, page: str) -> int:
    table = {cells(line)[0]: cells(line) for line in Path(page).read_text().splitlines()}
    written = dict(list(zip(table["Adapter"], table[ROWS[os.environ["MODEL_ADAPTER"]]]))[1:-1])
    status = status_of(verbshim)
    found = {feature: status[feature]["state"] for feature in written}
    found = {feature: WORDS.get(state, state) for feature, state in found.items()}
    print(f"the manual says {written}\nstatus says     {found}")
    return 0 if found == written else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
