"""Runs rdma-core's Python suite and writes one line per test: its name, outcome and reason.

The suite's own runner exits with 0 when tests are skipped, and prints nothing fit to compare.
"""

import argparse
import importlib
import sys
import unittest
from collections.abc import Iterator
from pathlib import Path


def each_test(suite: unittest.TestSuite) -> Iterator[unittest.TestCase]:
    for member in suite:
        if isinstance(member, unittest.TestSuite):
            yield from each_test(member)
        else:
            yield member


def outcome_of(test: unittest.TestCase) -> str:
    result = unittest.TestResult()
    test.run(result)
    for _, traceback in result.errors + result.failures:
        print(traceback, file=sys.stderr)
        return "failed " + traceback.strip().splitlines()[-1]
    for _, reason in result.skipped:
        return "skipped " + " ".join(reason.split())
    return "passed"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="the suite, unpacked in a folder named tests")
    parser.add_argument("report", type=argparse.FileType("w"))
    parser.add_argument("patterns", nargs="+", help="tests to run, such as '*xrc*'")
    options = parser.parse_args()

    sys.path[:0] = [str(options.folder), str(options.folder.parent)]
    sys.argv[1:] = ["--dev", "rxe0", "--gid", "1"]
    importlib.import_module("args_parser").parser.parse_args()
    loader = unittest.TestLoader()
    loader.testNamePatterns = options.patterns
    for test in each_test(loader.loadTestsFromModule(importlib.import_module("tests"))):
        print(test.id(), file=sys.stderr, flush=True)
        print(test.id(), outcome_of(test), file=options.report, flush=True)


if __name__ == "__main__":
    main()
