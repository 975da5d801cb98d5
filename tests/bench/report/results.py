"""Reads a folder of raw results, and turns slices into figures."""

import csv
import json
from collections import defaultdict
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import NamedTuple

from experiments import EXPERIMENTS, Cell, Effort, Experiment


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"


class Figure(NamedTuple):
    """The median of the runs, and the lowest and highest of them."""

    value: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{number(self.value)} ({number(self.low)}–{number(self.high)})"


class Results:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.about: dict[str, str] = json.loads(self.read("about.json"))
        self.effort = Effort(**json.loads(self.read("effort.json")))
        self.slices: dict[Cell, list[float]] = defaultdict(list)
        for experiment in EXPERIMENTS:
            for work, count, link, value in self.rows(f"{experiment.name}.csv"):
                self.slices[Cell(experiment, work, int(count), link)].append(float(value))
        self.instructions = {
            row: float(count)
            for row, count, *_ in map(str.split, self.read("instructions.txt").splitlines()[1:])
        }
        self.locks = {
            name: (int(stops), stuck == "1") for name, stops, stuck in self.rows("locks.csv")
        }

    def read(self, name: str) -> str:
        path = self.folder / name
        return path.read_text() if path.exists() else ""

    def rows(self, name: str) -> list[list[str]]:
        return list(csv.reader(self.read(name).splitlines()))

    def rounds(self, experiment: Experiment) -> int:
        return int(sum(self.slices.get(Cell(experiment, "rounds", 0, ""), [])))

    def complete(self, cell: Cell) -> list[float]:
        """The cell's slices, or none if its link failed on the way."""
        slices = self.slices.get(cell, [])
        return slices if len(slices) == self.rounds(cell.experiment) else []

    def summarise(self, slices: list[float]) -> Figure | None:
        if not slices:
            return None
        cuts = [run * len(slices) // self.effort.runs for run in range(self.effort.runs + 1)]
        runs = [median(slices[start:end]) for start, end in pairwise(cuts)]
        return Figure(median(runs), min(runs), max(runs))

    def figure(self, cell: Cell) -> Figure | None:
        return self.summarise(self.complete(cell))

    def ratio(self, cell: Cell, baseline: str) -> Figure | None:
        """Each slice is divided by the baseline's slice of the same round."""
        pairs = zip(self.complete(cell), self.complete(cell.on(baseline)))
        return self.summarise([mine / theirs for mine, theirs in pairs])

    def footprint(self, cell: Cell, what: str) -> float | None:
        return next(iter(self.slices.get(cell._replace(work=what), [])), None)

    def crowd_rate(self, cell: Cell, pattern: str) -> Figure | None:
        slices = self.slices.get(cell._replace(work=pattern), [])
        return self.summarise(slices) if len(slices) >= self.effort.runs else None

    def lacks(self, cell: Cell) -> bool:
        if cell.experiment.is_timed:
            return not self.complete(cell)
        return self.footprint(cell, "queue_pairs") is None
