#!/usr/bin/env python3
"""Tests of the verbshim command and of installing it that need no RDMA device."""

import contextlib
import json
import os
import re
import shutil
import socket
import subprocess
import tempfile
import unittest
from collections.abc import Callable
from functools import partial
from pathlib import Path

SOURCE = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("TEST_BUILD", SOURCE / "build")).resolve()
COMMAND = BUILD / "tools/verbshim"
SUBCOMMANDS = ("status", "run", "enable", "disable", "check", "bench", "stats")

Result = subprocess.CompletedProcess[str]


def execute(*words: str | Path, **variables: str) -> Result:
    environment = {"PATH": os.environ["PATH"], "VERBSHIM_CONFIG": "/dev/null", **variables}
    return subprocess.run(
        words, env=environment, capture_output=True, text=True, timeout=100, check=False
    )


def verbshim(*words: str | Path, **variables: str) -> Result:
    return execute(COMMAND, *words, **variables)


def options_of(subcommand: str) -> set[str]:
    return set(
        re.findall(r"^  (?:-.,)?(--[a-z-]+)", verbshim(subcommand, "-h").stdout, re.MULTILINE)
    )


def complete(*words: str) -> set[str]:
    script = """source "$0"; COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1))
                _verbshim "$1"; echo "${COMPREPLY[@]}" """
    completion = SOURCE / "tools/completion.bash"
    return set(execute("bash", "-c", script, completion, COMMAND, *words).stdout.split())


class InFolder(unittest.TestCase):
    def setUp(self) -> None:
        self.folder = Path(tempfile.mkdtemp()).resolve()
        self.addCleanup(shutil.rmtree, self.folder)


class Usage(unittest.TestCase):
    def test_version(self) -> None:
        self.assertRegex(verbshim("--version").stdout, r"^verbshim \d+\.\d+\.\d+\n$")

    def test_help_is_a_command_too(self) -> None:
        for topic in map(str.split, ("", *SUBCOMMANDS)):
            result = verbshim("help", *topic)
            self.assertEqual(result.returncode, 0)
            self.assertIn(" ".join(["Usage: verbshim", *topic]), result.stdout)
            self.assertEqual(result.stdout, verbshim(*topic, "--help").stdout)

    def test_wrong_usage_says_why(self) -> None:
        for words, reason in (
            ("", "Usage"),
            ("statsu", "statsu"),
            ("stats x", "PID"),
            ("stats --count 1", "--watch"),
            ("help statsu", "no command statsu"),
            ("check --server host", "excludes"),
            ("check --bind ::1", "--server"),
            ("check --tcp-port 1", "--server"),
            ("bench --rounds 0", "--rounds"),
            ("run --", "program"),
            ("run --rdd require -- true", "--rdd"),
            ("run --rd on -- true", "off, prefer or require"),
            ("run --config /nowhere -- true", "/nowhere"),
        ):
            result = verbshim(*words.split())
            self.assertEqual((result.returncode, result.stdout), (2, ""), words)
            self.assertIn(reason, result.stderr)

    def test_a_report_that_cannot_be_written_is_a_failure(self) -> None:
        self.assertEqual(execute("sh", "-c", '"$0" stats >/dev/full', COMMAND).returncode, 1)

    def test_the_manual_has_every_option(self) -> None:
        page = (SOURCE / "man/verbshim.1").read_text().replace("\\-", "-")
        keys = json.loads(verbshim("status", "--json", "-d", "absent").stdout)["settings"]
        settings = {"--" + key.replace("_", "-") for key in keys}
        self.assertEqual(options_of("run"), settings | {"--help", "--config"})
        for subcommand in SUBCOMMANDS:
            section = re.split(r"\n\.S[SH] ", page.split(f".SS {subcommand}\n")[1])[0]
            tags = re.findall(r"^\.T[PQ]\n(.*)", section, re.MULTILINE)
            described = set(re.findall(r"--[a-z][a-z-]*", " ".join(tags)))
            self.assertEqual(described, options_of(subcommand) - settings - {"--help", "--json"})

    def test_completion(self) -> None:
        self.assertEqual(complete("st"), {"status", "stats"})
        self.assertEqual(complete("run", "--rd", ""), {"off", "prefer", "require"})
        self.assertEqual(complete("run", "--srq-depth", "f"), {"full"})
        self.assertEqual(complete("run", "--pool-size", ""), set())
        self.assertEqual(complete("check", "--json", "--p"), {"--port"})
        self.assertEqual(complete("help", "b"), {"bench"})
        for subcommand in SUBCOMMANDS:
            self.assertEqual(complete(subcommand, "-"), options_of(subcommand))


class Reports(InFolder):
    def test_a_missing_device_comes_with_a_remedy(self) -> None:
        for subcommand in ("status", "check"):
            result = verbshim(subcommand, "--json", "-d", "absent")
            report = json.loads(result.stdout)
            self.assertEqual((result.returncode, report["devices"]), (3, []))
            self.assertRegex(report["problems"][0]["problem"], "RDMA device|no device absent")
            self.assertIn(
                report["problems"][0]["remedy"], verbshim(subcommand, "-d", "absent").stdout
            )

    def test_status_shows_where_each_value_came_from(self) -> None:
        file = self.folder / "a.conf"
        file.write_text("srq = off\nsrq_budget = lots\n[program app]\nrd = prefer\n")
        words = ("status", "--json", "-d", "absent", "--program", "app")
        report = json.loads(
            verbshim(*words, VERBSHIM_CONFIG=str(file), VERBSHIM_SRQ="ALWAYS").stdout
        )
        self.assertEqual(report["settings"]["rd"], {"value": "prefer", "origin": f"{file}:4"})
        self.assertEqual(report["settings"]["srq"], {"value": "always", "origin": "VERBSHIM_SRQ"})
        self.assertEqual(report["settings"]["xrc"], {"value": "auto", "origin": "default"})
        self.assertIn(f"{file}:2: srq_budget cannot be 'lots'", report["problems"][-1]["problem"])

    def test_text_from_a_file_stays_text(self) -> None:
        file = self.folder / "a.conf"
        file.write_bytes(b'rd = \x1b[2J\xc2\x9b"\\x\n')
        text = verbshim("status", "-d", "absent", VERBSHIM_CONFIG=str(file)).stdout
        self.assertIn("""'?[2J??"\\x'""", text)
        file.write_bytes(b'rd = \xff"\x1b\n')
        text = verbshim("status", "--json", "-d", "absent", VERBSHIM_CONFIG=str(file)).stdout
        self.assertIn("'\ufffd\"\x1b'", json.loads(text)["problems"][-1]["problem"])

    def test_stats_of_a_process_with_nothing_to_show(self) -> None:
        for pid, reason in ((os.getpid(), "has no counters"), (2**31 - 1, "no process")):
            result = verbshim("stats", str(pid))
            self.assertEqual(result.returncode, 3)
            self.assertIn(reason, result.stdout)

    def test_watch_gives_one_line_for_each_report(self) -> None:
        result = verbshim("stats", "--watch", "--count", "2", "--json")
        first, second = map(json.loads, result.stdout.splitlines())
        self.assertLess(first["time"], second["time"])


class TwoHosts(unittest.TestCase):
    """The real command against another of its kind, or against a socket of the test's."""

    GREETING = b"gverbshim 1 check\n"

    def start(self, *words: str) -> "subprocess.Popen[str]":
        process = subprocess.Popen(
            [COMMAND, *words, "-d", "absent"],
            env={"VERBSHIM_CONFIG": "/dev/null"},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        self.addCleanup(process.communicate)
        self.addCleanup(process.kill)
        return process

    def start_server(self) -> "tuple[subprocess.Popen[str], str]":
        server = self.start("check", "--server", "--bind", "127.0.0.1", "-p", "0", "--json")
        assert server.stderr is not None
        return server, re.findall(r"TCP port (\d+)", server.stderr.readline())[0]

    def answer_with(self, reply: Callable[[bytes], bytes]) -> str:
        """Returns the client's report. `reply` gets what the client says of its host."""
        with socket.create_server(("127.0.0.1", 0)) as listener:
            listener.settimeout(60)
            client = self.start("check", "127.0.0.1", "-p", str(listener.getsockname()[1]))
            with listener.accept()[0] as connection, connection.makefile("rb") as lines:
                self.assertEqual(lines.readline(), self.GREETING)
                connection.sendall(self.GREETING)
                answer = reply(lines.readline())
                with contextlib.suppress(OSError):
                    connection.sendall(answer)
                    connection.shutdown(socket.SHUT_WR)
                report = client.communicate(timeout=60)[0]
        self.assertIn(client.returncode, (1, 3))
        return report

    def test_a_server_outlasts_strangers_and_both_ends_report_alike(self) -> None:
        server, port = self.start_server()
        for stray in (b"", b"GET / HTTP/1.0\r\n\r\n"):
            with socket.create_connection(("127.0.0.1", int(port))) as connection:
                connection.sendall(stray)
        wrong = verbshim("bench", "127.0.0.1", "-p", port)
        self.assertEqual(wrong.returncode, 1)
        self.assertIn("The other end runs verbshim check", wrong.stdout)
        client = verbshim("check", "127.0.0.1", "-p", port, "-d", "absent", "--json")
        self.assertEqual(server.communicate(timeout=60)[0], client.stdout)
        self.assertEqual((server.returncode, client.returncode), (3, 3))
        problems = [each["problem"][:14] for each in json.loads(client.stdout)["problems"]]
        self.assertEqual(problems, ["On the client:", "On the server:"])

    def test_no_server_and_a_port_in_use(self) -> None:
        with socket.socket() as holder:
            holder.bind(("127.0.0.1", 0))
            port = str(holder.getsockname()[1])
            client = verbshim("check", "127.0.0.1", "-p", port)
            server = verbshim("check", "--server", "--bind", "127.0.0.1", "-p", port)
        self.assertEqual((client.returncode, server.returncode), (1, 1))
        self.assertIn("Install verbshim there", client.stdout)
        self.assertIn("Cannot listen on TCP port " + port, server.stdout)

    def test_malformed_messages_are_refused(self) -> None:
        for answer, reason in (
            (b"", "closed the connection"),
            (b"h{", "closed the connection"),
            (b"n1\n", "does not understand"),
            (b"h{}\n", "does not understand"),
            (b"h\xff\x00\n", "does not understand"),
            (b"h" + b"[" * 30000 + b"]" * 30000 + b"\n", "does not understand"),
            (b"h" + b" " * 100000, "too long"),
        ):
            self.assertIn(reason, self.answer_with(partial(replaced, answer)), answer[:20])

    def test_each_field_of_a_host_is_checked(self) -> None:
        port = {"description": "", "kind": "RoCE v2", "has_srq": False}
        port |= {"address": "192.0.2.1", "lid": 0, "mtu": 1024}
        self.assertIn("192.0.2.1, RoCE v2", self.answer_with(partial(changed, {"port": port})))
        for fields in (
            {"version": 1},
            {"pool_ports": "9-1"},
            {"pool_allow": "some"},
            {"standbys": ["192.0.2.1"] * 4},
            {"problems": []},
            {"port": port | {"address": "224.0.0.1"}},
            {"port": port | {"lid": -1}},
            {"port": port | {"mtu": 7}},
        ):
            self.assertIn("does not understand", self.answer_with(partial(changed, fields)), fields)

    def test_text_from_the_other_end_stays_text(self) -> None:
        report = self.answer_with(partial(changed, {"system": "\x1b[2J\nforged", "newer": 1}))
        self.assertIn("?[2J?forged", report)


def replaced(answer: bytes, _message: bytes) -> bytes:
    return answer


def changed(fields: object, message: bytes) -> bytes:
    return b"h" + json.dumps(json.loads(message[1:]) | fields).encode() + b"\n"


class Run(InFolder):
    def test_arguments_and_status_pass_untouched(self) -> None:
        words = ["[a,b]", "", "--", "--rd", "status", "a b"]
        for run in (["run"], ["run", "--"]):
            result = verbshim(*run, "printf", "%s\n", *words)
            self.assertEqual((result.stdout.splitlines(), result.stderr), (words, ""))
        self.assertEqual(verbshim("run", "--", "sh", "-c", "exit 42").returncode, 42)
        self.assertEqual(verbshim("run", "--", self.folder / "absent").returncode, 127)
        self.assertEqual(verbshim("run", "--", self.folder).returncode, 126)

    def test_options_win_and_other_preloads_stay(self) -> None:
        words = ("run", "--rd", "require", "--", "printenv", "VERBSHIM_RD", "LD_PRELOAD")
        result = verbshim(*words, VERBSHIM_RD="off", LD_PRELOAD="libm.so.6")
        self.assertRegex(result.stdout, r"^require\nlibm.so.6:/.*/libverbshim-preload\.so\n$")

    def test_a_command_without_its_plugin_says_so(self) -> None:
        result = execute(shutil.copy(COMMAND, self.folder), "run", "--", "true")
        self.assertEqual(result.returncode, 125)
        self.assertIn("cannot read the plugin", result.stderr)


class Install(InFolder):
    def install(self, prefix: str) -> None:
        words = ("cmake", "--install", str(BUILD), "--strip", "--prefix", prefix)
        result = execute(*words, DESTDIR=str(self.folder))
        self.assertEqual(result.returncode, 0, result.stderr)

    def test_usr_gets_etc_and_keeps_edited_settings(self) -> None:
        self.install("/usr")
        driver = self.folder / "etc/libibverbs.d/verbshim.driver"
        self.assertEqual(driver.read_text(), "driver verbshim\n")
        (self.folder / "etc/verbshim.conf").write_text("rd = prefer\n")
        self.install("/usr")
        self.assertEqual((self.folder / "etc/verbshim.conf").read_text(), "rd = prefer\n")

    def test_every_known_abi_names_the_one_plugin(self) -> None:
        self.install("/usr")
        cache = (BUILD / "CMakeCache.txt").read_text()
        known = re.findall(r"^VERBSHIM_KNOWN_ABIS:\w+=(.+)", cache, re.MULTILINE)[0].split(";")
        (folder,) = self.folder.glob("usr/**/libibverbs")
        files = {(folder / f"libverbshim-rdmav{abi}.so").resolve(strict=True) for abi in known}
        self.assertEqual([file.parent for file in files], [folder])

    def test_another_prefix_holds_everything_and_can_move(self) -> None:
        self.install("/opt/x")
        self.assertEqual(os.listdir(self.folder), ["opt"])
        prefix = (self.folder / "opt/x").rename(self.folder / "with space")
        maps = execute(prefix / "bin/verbshim", "run", "--", "cat", "/proc/self/maps").stdout
        self.assertRegex(maps, re.escape(str(prefix)) + r"/.*/libverbshim-preload\.so")


if __name__ == "__main__":
    unittest.main()
