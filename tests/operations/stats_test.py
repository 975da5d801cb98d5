#!/usr/bin/env python3
"""Tests of `verbshim stats` against processes that publish known counters."""

import json
import os
import re
import subprocess
import unittest
from pathlib import Path

SOURCE = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("TEST_BUILD", SOURCE / "build")).resolve()

Result = subprocess.CompletedProcess[str]


def stats(*words: str) -> Result:
    return subprocess.run(
        [BUILD / "tools/verbshim", "stats", *words],
        capture_output=True,
        encoding="utf-8",
        errors="backslashreplace",
        timeout=100,
        check=False,
    )


def promtool(metrics: str) -> Result:
    words = ["promtool", "check", "metrics"]
    return subprocess.run(words, input=metrics, capture_output=True, encoding="utf-8", check=False)


def samples(metrics: str) -> dict[str, int]:
    pairs = (line.rsplit(" ", 1) for line in metrics.splitlines() if not line.startswith("#"))
    return {series: int(value) for series, value in pairs}


class Stats(unittest.TestCase):
    def start(self, *words: bytes) -> str:
        """Takes the program's name and its devices, and returns its process id."""
        process = subprocess.Popen(
            words,
            executable=BUILD / "tests/operations/counter_source",
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        self.addCleanup(process.communicate)
        assert process.stdout is not None
        self.assertEqual(process.stdout.readline(), b"ready\n")
        return str(process.pid)

    def metrics(self, *words: str, status: int = 0) -> str:
        result = stats("--prometheus", *words)
        self.assertEqual((result.returncode, result.stderr), (status, ""))
        verdict = promtool(result.stdout)
        self.assertEqual((verdict.returncode, verdict.stdout + verdict.stderr), (0, ""))
        return result.stdout

    def test_promtool_can_fail(self) -> None:
        self.assertNotEqual(promtool('# HELP a A.\na{b="c"d"} 1\n').returncode, 0)

    def test_every_counter_is_a_metric(self) -> None:
        pid = self.start(b"app", b"dev0")
        names = """messages_received_total messages_sent_total copied_bytes_total srq_empty_total
                   pinned_bytes connections connects_total evictions_total resends_total
                   path_moves_total members staged_depth rationed_members ran_dry_total"""
        labels = f'{{pid="{pid}",program="app",device="dev0"}}'
        expected = {f"verbshim_{name}{labels}": n for n, name in enumerate(names.split(), 1)}
        expected |= {"verbshim_processes": 1, "verbshim_unreadable_processes": 0}
        expected[f"verbshim_moved_peers{labels}"] = 1
        self.assertEqual(samples(self.metrics(pid)), expected)

    def test_the_manual_has_every_counter(self) -> None:
        pid = self.start(b"app", b"dev0")
        page = (SOURCE / "docs/monitoring.md").read_text()
        (device,) = json.loads(stats(pid, "--json").stdout)["processes"][0]["devices"]
        headings = stats(pid).stdout.splitlines()[0].split()[3:]
        metrics = re.findall(r"^# TYPE (\w+)", self.metrics(pid), re.MULTILINE)
        for name in [*device, *headings, *metrics]:
            self.assertIn(f"`{name}`", page)

    def test_several_processes_share_each_heading(self) -> None:
        pids = [self.start(b"app", b"dev0", b"dev1") for _ in range(2)]
        found = samples(self.metrics())
        for pid in pids:
            self.assertEqual(
                found[f'verbshim_members{{pid="{pid}",program="app",device="dev1"}}'], 11
            )

    def test_names_stay_text(self) -> None:
        pid = self.start(b'a"} 1\nforged{b="\\\xff\xc3\xa9\xed\xa0\x80', b"d\xfe", b"d\xfd")
        labels = f'pid="{pid}",' + r'program="a\"} 1?forged{b=\"\\é",device="d"'
        lines = [line for line in self.metrics(pid).splitlines() if line.startswith("verbshim_mem")]
        self.assertEqual(lines, [f"verbshim_members{{{labels}}} 22"])

    def test_nothing_to_show_is_still_a_valid_file(self) -> None:
        metrics = self.metrics(str(os.getpid()), status=3)
        self.assertEqual(samples(metrics)["verbshim_processes"], 0)
        self.assertRegex(metrics, r"^# Process \d+ has no counters")

    def test_metrics_are_one_report_in_one_format(self) -> None:
        for other in ("--json", "--watch"):
            result = stats("--prometheus", other)
            self.assertEqual((result.returncode, result.stdout), (2, ""))
            self.assertIn(other, result.stderr)

    def test_each_peers_path_is_shown(self) -> None:
        pid = self.start(b"app", b"dev0")
        (device,) = json.loads(stats(pid, "--json").stdout)["processes"][0]["devices"]
        first = {"peer": "192.0.2.7", "device": "dev0", "remote": "192.0.2.7"}
        moved = {"peer": "192.0.2.8", "device": "spare0", "remote": "2001:db8::8"}
        self.assertEqual((device["paths"], device["path_moves"]), ([first, moved], 10))
        last_row = stats(pid).stdout.splitlines()[-1].split()
        self.assertEqual(last_row, [pid, "dev0", *moved.values()])

    def test_an_interval_takes_fractions_and_units(self) -> None:
        for text, seconds in (("0.5", 0.5), ("1s", 1), ("200ms", 0.2), ("0.005 MIN", 0.3)):
            result = stats("--watch", "--count", "2", "--json", "--interval", text)
            first, second = (json.loads(line)["time"] for line in result.stdout.splitlines())
            self.assertGreaterEqual(second - first, seconds * 0.99, text)
            self.assertLess(second - first, 60, text)

    def test_a_wrong_interval_is_named(self) -> None:
        for text in ("0", "-1", "1ms", "25h", "soon", "1x", "nan", "inf", "0,5", "1e999"):
            result = stats("--watch", "--count", "1", f"--interval={text}")
            self.assertEqual((result.returncode, result.stdout), (2, ""), text)
            self.assertIn(f"'{text}' is not a time from 10ms to 24h", result.stderr)


if __name__ == "__main__":
    unittest.main()
