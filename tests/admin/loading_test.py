#!/usr/bin/env python3
"""Tests of getting the plugin into programs that have a libibverbs of their own.

The programs are those of the rdma-core in TEST_RDMA_CORE, copied to a scratch prefix. The device is
a model of an adapter without an SRQ.
"""

import json
import os
import re
import shutil
import subprocess
import tempfile
import unittest
from pathlib import Path
from typing import Any

BUILD = Path(os.environ["TEST_BUILD"])
RDMA_CORE = Path(os.environ["TEST_RDMA_CORE"])
COMMAND = BUILD / "tools/verbshim"
MODEL = str(BUILD / "tests/models/libverbshim_models.so")

Result = subprocess.CompletedProcess[str]


def execute(*words: str | Path, **variables: str) -> Result:
    environment = {
        "PATH": os.environ["PATH"],
        "VERBSHIM_CONFIG": "/dev/null",
        "LD_PRELOAD": MODEL,
        "MODEL_ADAPTER": "mana",
        **variables,
    }
    return subprocess.run(
        words, env=environment, capture_output=True, text=True, timeout=100, check=False
    )


def replace_bytes(file: Path, old: bytes, new: bytes) -> None:
    """In each C string, as conda does when it installs. `new` is no longer than `old`."""
    text, count = re.subn(
        re.escape(old) + b"[^\0]*",
        lambda found: found[0].replace(old, new).ljust(len(found[0]), b"\0"),
        file.read_bytes(),
    )
    assert count > 0 and len(new) <= len(old), (file, old, new)
    file.write_bytes(text)


class InPrefix(unittest.TestCase):
    def setUp(self) -> None:
        self.prefix = Path(tempfile.mkdtemp(prefix="a b", dir="/tmp")).resolve()
        self.addCleanup(shutil.rmtree, self.prefix)
        for folder in ("bin", "lib", "etc"):
            shutil.copytree(RDMA_CORE / folder, self.prefix / folder, symlinks=True)
        self.libibverbs = (self.prefix / "lib/libibverbs.so.1").resolve()
        replace_bytes(self.libibverbs, bytes(RDMA_CORE), bytes(self.prefix))
        self.devinfo = self.prefix / "bin/ibv_devinfo"
        self.driver_file = self.prefix / "etc/libibverbs.d/verbshim.driver"

    def compile(self, name: str, source: str, *options: str | Path) -> Path:
        program = self.prefix / "bin" / name
        words = ["cc", "-x", "c", "-", "-x", "none", "-o", str(program), "-Wl,--no-as-needed"]
        subprocess.run([*words, *options], input=source, text=True, check=True)
        return program

    def devinfo_with_vendor(self) -> Path:
        """A program that links the vendor's library, so that libibverbs loads no driver."""
        source = """
            #include <infiniband/verbs.h>
            #include <stdio.h>
            int main(void) {
              struct ibv_device_attr attr;
              if (ibv_query_device(ibv_open_device(ibv_get_device_list(NULL)[0]), &attr)) return 1;
              printf("max_srq: %d\\n", attr.max_srq);
            }"""
        lib = self.prefix / "lib"
        libraries = (lib / "libibverbs.so.1", lib / "libmana.so.1")
        return self.compile("linked", source, *libraries, f"-Wl,-rpath,{lib}")

    def has_srq(self, *words: str | Path, **variables: str) -> bool:
        result = execute(*words, "-v", **variables)
        self.assertEqual((result.returncode, result.stderr), (0, ""))
        return int(re.findall(r"max_srq:\s+(\d+)", result.stdout)[0]) > 0

    def status(self, program: str | Path, code: int, *before: str | Path) -> Any:
        result = execute(*before, COMMAND, "status", "--json", "-d", "model0", "--", program)
        self.assertEqual((result.returncode, result.stderr), (code, ""), result.stdout)
        return json.loads(result.stdout)

    def expect(self, code: int, text: str, *words: str | Path, **variables: str) -> None:
        result = execute(COMMAND, *words, **variables)
        self.assertEqual(result.returncode, code, result)
        self.assertIn(text, result.stdout + result.stderr)

    def files(self) -> set[Path]:
        return set(self.prefix.rglob("*"))


class Run(InPrefix):
    def test_a_program_and_its_children_get_the_plugin(self) -> None:
        self.assertFalse(self.has_srq(self.devinfo))
        self.assertTrue(self.has_srq(COMMAND, "run", "--", self.devinfo))
        child = ("sh", "-c", 'cd / && "$0" "$@"; exit', self.devinfo)
        self.assertTrue(self.has_srq(COMMAND, "run", "--", *child))

    def test_so_does_one_that_links_its_vendor(self) -> None:
        program = self.devinfo_with_vendor()
        self.assertFalse(self.has_srq(program))
        self.assertTrue(self.has_srq(COMMAND, "run", "--", program))

    def test_so_does_one_that_loads_both_privately(self) -> None:
        script = """if True:
            import ctypes, sys
            verbs = ctypes.CDLL(sys.argv[1])
            verbs.ibv_get_device_list.restype = ctypes.POINTER(ctypes.c_void_p)
            verbs.ibv_open_device.restype = ctypes.c_void_p
            context = verbs.ibv_open_device(ctypes.c_void_p(verbs.ibv_get_device_list(None)[0]))
            print(bool(context), "libverbshim-rdmav" in open("/proc/self/maps").read())"""
        words = ("/usr/bin/python3", "-c", script, self.prefix / "lib/libmana.so.1")
        result = execute(COMMAND, "run", "--", *words)
        self.assertEqual((result.stdout, result.stderr), ("True True\n", ""))

    def test_no_other_library_comes_into_a_program(self) -> None:
        def libraries(*before: str | Path) -> set[str]:
            maps = execute(*before, "cat", "/proc/self/maps", LD_PRELOAD="").stdout
            return set(re.findall(r"[^/]+\.so.*", maps))

        self.assertEqual(libraries(COMMAND, "run", "--") - libraries(), {"libverbshim-preload.so"})

    def test_the_drivers_of_the_environment_stay(self) -> None:
        (self.prefix / "etc/libibverbs.d/mana.driver").unlink()
        for variable in ("RDMAV_DRIVERS", "IBV_DRIVERS"):
            self.assertTrue(self.has_srq(COMMAND, "run", "--", self.devinfo, **{variable: "mana"}))

    def test_its_own_plugin_wins_over_an_installed_one(self) -> None:
        for name in (BUILD / "provider").glob("libverbshim-rdmav*.so"):
            shutil.copy(name, self.prefix / "lib/libibverbs")
        self.driver_file.write_text("driver verbshim\n")
        path = self.status(self.devinfo, 0, COMMAND, "run", "--")["plugin"]["path"]
        self.assertEqual(Path(path).parent, BUILD.resolve() / "provider")

    def test_a_renamed_libibverbs_is_left_alone(self) -> None:
        program = self.devinfo_with_vendor()
        for file in (program, self.libibverbs, self.prefix / "lib/libmana.so.1"):
            replace_bytes(file, b"libibverbs.so.1", b"libibverbs-x.so")
        (self.prefix / "lib/libibverbs.so.1").rename(self.prefix / "lib/libibverbs-x.so")
        self.assertIn("renamed copy", self.status(program, 1)["problems"][0]["problem"])
        self.expect(0, "another name than libibverbs.so.1", "run", "--", program)
        # The plugin then comes with this machine's libibverbs, whose tables differ.
        plugin = next((BUILD / "provider").glob("libverbshim-rdmav*.so"))
        script = """if True:
            import ctypes, sys
            verbs = ctypes.CDLL(sys.argv[1])
            ctypes.CDLL(sys.argv[2])
            verbs.ibv_get_device_list.restype = ctypes.POINTER(ctypes.c_void_p)
            verbs.ibv_open_device.restype = ctypes.c_void_p
            context = verbs.ibv_open_device(ctypes.c_void_p(verbs.ibv_get_device_list(None)[0]))
            print(verbs.ibv_query_device(ctypes.c_void_p(context), ctypes.create_string_buffer(999)))"""
        words = ("/usr/bin/python3", "-c", script, self.prefix / "lib/libmana.so.1", plugin)
        result = execute(*words, VERBSHIM_LOG="debug")
        self.assertEqual((result.returncode, result.stdout, result.stderr), (0, "0\n", ""))


class Enable(InPrefix):
    def test_enable_and_disable_can_be_repeated_and_leave_nothing(self) -> None:
        before = self.files()
        for _ in range(2):
            self.expect(0, "now load", "enable", self.prefix)
            self.assertTrue(self.has_srq(self.devinfo))
        for _ in range(2):
            self.expect(0, "do not load", "disable", CONDA_PREFIX=str(self.prefix))
            self.assertEqual(self.files(), before)

    def test_other_users_can_read_the_driver_file(self) -> None:
        execute("sh", "-c", 'umask 077 && "$0" enable "$1"', COMMAND, self.prefix)
        self.assertEqual(self.driver_file.stat().st_mode & 0o777, 0o644)

    def test_links_to_a_verbshim_that_has_gone_are_replaced(self) -> None:
        self.expect(0, "now load", "enable", self.prefix)
        for link in self.prefix.glob("lib/libibverbs/libverbshim-*"):
            link.unlink()
            link.symlink_to("/nowhere")
        self.assertIn("cannot load", self.status(self.devinfo, 1)["problems"][0]["problem"])
        self.expect(0, "now load", "enable", self.prefix)
        self.assertTrue(self.has_srq(self.devinfo))

    def test_the_files_of_others_stay(self) -> None:
        for text, enabling, disabling in (("driver verbshim\n", 0, 1), ("# off\n", 1, 0)):
            self.driver_file.write_text(text)
            before = self.files()
            self.expect(enabling, str(self.driver_file), "enable", self.prefix)
            self.expect(disabling, "", "disable", self.prefix)
            self.assertEqual((self.files(), self.driver_file.read_text()), (before, text))

    def test_a_copied_prefix_does_not_change_the_original(self) -> None:
        copy = self.prefix / "copy"
        (copy / "lib").mkdir(parents=True)
        shutil.copy(self.libibverbs, copy / "lib/libibverbs.so.1")
        before = self.files()
        self.expect(1, "outside the prefix", "enable", copy)
        self.assertEqual(self.files(), before)

    def test_an_unknown_release_is_refused(self) -> None:
        self.libibverbs.write_bytes(
            re.sub(rb"-rdmav\d\d", b"-rdmav99", self.libibverbs.read_bytes())
        )
        self.expect(1, "private ABI 99", "enable", self.prefix)
        self.assertFalse(self.driver_file.exists())

    def test_a_prefix_is_needed(self) -> None:
        self.expect(2, "name a prefix", "enable")
        self.expect(3, "no libibverbs of its own", "enable", self.prefix / "bin")


class Status(InPrefix):
    def test_it_follows_the_libibverbs_of_the_program(self) -> None:
        report = self.status(self.devinfo, 1)
        self.assertEqual(report["program"], {"path": str(self.devinfo), "links_libibverbs": True})
        self.assertEqual(report["libibverbs"]["path"], str(self.libibverbs))
        self.assertFalse(report["plugin"]["loads"])
        self.assertEqual(report["devices"][0]["srq"]["state"], "off")
        self.assertIn(f"verbshim enable '{self.prefix}'", report["problems"][0]["remedy"])
        self.assertTrue(self.status(self.devinfo, 0, COMMAND, "run", "--")["plugin"]["loads"])
        self.expect(0, "now load", "enable", self.prefix)
        self.assertEqual(self.status(self.devinfo, 0)["devices"][0]["srq"]["state"], "emulated")

    def test_it_needs_no_device(self) -> None:
        words = ("status", "-d", "absent", "--", self.devinfo)
        self.expect(1, "would not load", *words, LD_PRELOAD="")
        self.expect(0, "now load", "enable", self.prefix)
        self.expect(3, "would load", *words, LD_PRELOAD="")

    def test_a_linked_vendor_is_named(self) -> None:
        self.expect(0, "now load", "enable", self.prefix)
        program = self.devinfo_with_vendor()
        self.assertFalse(self.has_srq(program))
        (problem,) = self.status(program, 1)["problems"]
        self.assertIn("libmana.so.1 claims every device", problem["problem"])
        self.assertTrue(self.status(program, 0, COMMAND, "run", "--")["plugin"]["loads"])

    def test_a_script_stands_for_its_interpreter_and_neither_runs(self) -> None:
        mark = self.prefix / "ran"
        source = f'#include <stdio.h>\nint main(void) {{ return !fopen("{mark}", "w"); }}'
        interpreter = self.compile("interpreter", source, "-Wl,-rpath,$ORIGIN/../lib")
        script = self.prefix / "bin/script"
        script.write_text("#!/usr/bin/env -S interpreter -u\r\n")
        script.chmod(0o755)
        report = self.status("script", 1, "env", f"PATH={script.parent}")
        self.assertEqual(report["program"], {"path": str(interpreter), "links_libibverbs": False})
        self.assertEqual(report["libibverbs"]["path"], str(self.libibverbs))
        static = self.compile("static", source, "-static")
        self.assertIn("not a dynamically", self.status(static, 1)["problems"][0]["problem"])
        self.assertFalse(mark.exists())

    def test_an_old_cpp_library_is_named(self) -> None:
        self.expect(0, "now load", "enable", self.prefix)
        library = (self.prefix / "lib/libstdc++.so.6").resolve()
        versions = self.prefix / "versions"
        versions.write_text("GLIBCXX_3.4 { };")
        self.compile("old", "", "-shared", f"-Wl,--version-script,{versions}").rename(library)
        program = self.compile(
            "app", "int main(void) {}", "-Wl,--disable-new-dtags,-rpath,$ORIGIN/../lib"
        )
        # The model needs the C++ library too.
        self.expect(1, "libstdc++.so.6: version", "status", "--", program, LD_PRELOAD="")
        self.expect(0, "do not load", "disable", self.prefix)
        self.expect(1, "libstdc++.so.6: version", "enable", self.prefix, LD_PRELOAD="")

    def test_the_sections_for_the_program_apply(self) -> None:
        file = self.prefix / "a.conf"
        file.write_text("[program ibv_devinfo]\npool_size = 7\n")
        report = self.status(self.devinfo, 1, "env", f"VERBSHIM_CONFIG={file}")
        self.assertEqual(report["settings"]["pool_size"]["value"], "7")

    def test_a_missing_program(self) -> None:
        self.expect(3, "no program absent", "status", "--", "absent")


if __name__ == "__main__":
    unittest.main()
