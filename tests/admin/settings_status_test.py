#!/usr/bin/env python3
"""Tests of what `verbshim status` says of a settings file, a running process and a standby."""

import json
import os
import subprocess
import tempfile
import unittest
from pathlib import Path

BUILD = Path(os.environ["TEST_BUILD"])
COMMAND = BUILD / "tools/verbshim"
ON_MODEL = {
    "LD_PRELOAD": str(BUILD / "tests/models/libverbshim_models.so"),
    "MODEL_ADAPTER": "irdma-roce",
}
# Opens a device, says so, and stays until its input ends.
DAEMON = """if True:
    import ctypes, sys
    verbs = ctypes.CDLL("libibverbs.so.1")
    verbs.ibv_get_device_list.restype = ctypes.POINTER(ctypes.c_void_p)
    verbs.ibv_open_device(ctypes.c_void_p(verbs.ibv_get_device_list(None)[0]))
    print("open", flush=True)
    sys.stdin.read()"""


def verbshim(*words: str | Path, **variables: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        [COMMAND, *words], env=variables, capture_output=True, text=True, timeout=100, check=False
    )


class WithFile(unittest.TestCase):
    def setUp(self) -> None:
        self.file = Path(self.enterContext(tempfile.TemporaryDirectory())) / "a.conf"


class CheckConfig(WithFile):
    def test_the_exit_status_is_about_the_file_alone(self) -> None:
        self.file.write_text("[device absent]\r\nRD = prefer\r\n")
        result = verbshim("status", "--check-config", self.file, VERBSHIM_SRQ="perhaps")
        self.assertEqual(
            (result.returncode, result.stdout), (0, f"{self.file}: no mistake found\n")
        )

    def test_mistakes_in_any_section_are_named(self) -> None:
        self.file.write_text("[program other]\nrd = on\npool_sise = 4\n")
        result = verbshim("status", "--json", "--check-config", self.file)
        places = [each["problem"].split(": ")[0] for each in json.loads(result.stdout)["problems"]]
        self.assertEqual((result.returncode, places), (1, [f"{self.file}:2", f"{self.file}:3"]))

    def test_a_missing_file_is_a_fault(self) -> None:
        result = verbshim("status", "--check-config", self.file)
        self.assertEqual(result.returncode, 1)
        self.assertIn("No such file", result.stdout)

    def test_it_goes_with_no_other_question(self) -> None:
        for words in ("-d rxe0", "--pid 1", "-- true"):
            result = verbshim("status", "--check-config", "/dev/null", *words.split())
            self.assertEqual((result.returncode, result.stdout), (2, ""), words)


class Pid(WithFile):
    def start_daemon(self) -> str:
        options = ("--config", str(self.file), "--rd", "prefer")
        daemon = subprocess.Popen(
            [COMMAND, "run", *options, "--", "/usr/bin/python3", "-c", DAEMON],
            env=ON_MODEL,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )
        self.enterContext(daemon)
        assert daemon.stdout is not None
        self.assertEqual(daemon.stdout.readline(), b"open\n")
        return str(daemon.pid)

    def test_it_shows_what_was_loaded_and_not_what_the_file_says_now(self) -> None:
        self.file.write_text("[device model*]\npool_size = 7\n")
        pid = self.start_daemon()
        self.file.write_text("pool_size = 9\n")
        result = verbshim("status", "--json", "--pid", pid, VERBSHIM_CONFIG=str(self.file))
        self.assertEqual(result.returncode, 0)
        (device,) = json.loads(result.stdout)["devices"]
        settings = device["settings"]
        self.assertEqual(settings["pool_size"], {"value": "7", "origin": f"{self.file}:2"})
        self.assertEqual(settings["rd"], {"value": "prefer", "origin": "VERBSHIM_RD"})
        text = verbshim("status", "--pid", pid).stdout
        self.assertRegex(text, rf"(?s)python3\n\n{device['name']}: .*pool_size = 7 ")

    def test_its_mistakes_are_shown_as_text(self) -> None:
        self.file.write_text("srq = \x1b[2J\n")
        result = verbshim("status", "--pid", self.start_daemon())
        self.assertEqual(result.returncode, 1)
        self.assertIn("srq cannot be '?[2J'", result.stdout)

    def test_a_process_with_nothing_to_show(self) -> None:
        for pid, reason in ((os.getpid(), "has not loaded the plugin"), (2**31 - 1, "no process")):
            result = verbshim("status", "--pid", str(pid))
            self.assertEqual(result.returncode, 3)
            self.assertIn(reason, result.stdout)


class Standby(unittest.TestCase):
    def test_one_that_cannot_work_is_a_problem(self) -> None:
        for standby, code in (("model1", 0), ("modle1", 1)):
            run = ("run", "--config", "/dev/null", "--pool-standby", standby, "--")
            result = verbshim(*run, COMMAND, "status", "--json", "-d", "model0", **ON_MODEL)
            problems = json.loads(result.stdout)["problems"]
            self.assertEqual((result.returncode, standby in str(problems)), (code, code == 1))


if __name__ == "__main__":
    unittest.main()
