"""ptq under Windows' rules for mappings, pipes and code pages, imposed here on Linux."""

import errno
import gc
import json
import mmap
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from ptq import Quantizer
from ptq.errors import Error
from ptq.formats import read_model
from ptq.graph.buffers import MappedFile, Stored
from ptq.isolation import RuntimeFailure, _Child, isolated
from tests.builder import Net, small_cnn
from tests.evaluation.pairs import command

needs_proc = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")

_NO_DELETING_WHILE_MAPPED = """
import os
def guarded(change, position):
    def call(*paths, dir_fd=None):
        folder = os.getcwd() if dir_fd is None else os.readlink(f"/proc/self/fd/{dir_fd}")
        with open("/proc/self/maps") as mapped:
            if os.path.join(folder, paths[position]) + "\\n" in mapped.read():
                raise PermissionError(13, "Access is denied")
        return change(*paths, **{} if dir_fd is None else {"dir_fd": dir_fd})
    return call
unlink, replace = guarded(os.unlink, 0), guarded(os.replace, 1)
"""


def test_a_section_is_mapped_wherever_it_starts(tmp_path, monkeypatch):
    monkeypatch.setattr(mmap, "ALLOCATIONGRANULARITY", 1 << 16)
    (path := tmp_path / "file").write_bytes(content := os.urandom(200_000))
    section = Stored.mapped(path, start := 5 * 16_384, 70_000)
    assert section.memory() == content[start : start + 70_000]
    assert section.part(7, 9).read().tobytes() == content[start + 7 : start + 16]
    assert isinstance(source := section.memory().obj, MappedFile) and len(source) == 16_384 + 70_000


@needs_proc
def test_an_output_that_was_read_can_be_replaced(tmp_path, monkeypatch):
    exec(_NO_DELETING_WHILE_MAPPED, rules := {})
    monkeypatch.setattr(os, "replace", rules["replace"])
    result = Quantizer(small_cnn()[0]).quantize("int8-dynamic", check=False)
    result.save(path := tmp_path / "out.tflite")
    gc.collect()
    model = read_model(path)
    with pytest.raises(Error, match=r"cannot write .*Access is denied"):
        result.save(path)
    del model
    result.save(path)
    assert list(tmp_path.iterdir()) == [path]


@needs_proc
@pytest.mark.parametrize("ending", ["del model", "pass"])
def test_a_temporary_file_that_is_mapped_goes_in_the_end(tmp_path, ending):
    script = f"""{_NO_DELETING_WHILE_MAPPED}
os.unlink = unlink
import sys
from ptq.files import Scratch
from ptq.graph.buffers import Stored
scratch = Scratch()
model = [Stored.mapped(path := scratch.put("model", b"weights"))]
model.append(model)
del scratch
assert path.exists()
{ending}
"""
    subprocess.run(
        [sys.executable, "-c", script], env=os.environ | {"TMPDIR": tmp_path}, check=True
    )
    deadline = time.monotonic() + 20 * (ending == "pass")
    while any(tmp_path.iterdir()) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not any(tmp_path.iterdir())


def closed_pipe(*_arguments, **_keywords):
    raise OSError(errno.EINVAL, "Invalid argument")


def test_a_child_that_died_before_its_job_is_a_failure_of_the_runtime(monkeypatch):
    child = _Child()
    child._process.terminate()
    monkeypatch.setattr("pickle.dump", closed_pipe)
    child.send("job")
    assert isinstance(child.receive()[1], RuntimeFailure)
    child.close()


def test_a_reader_that_stops_early_gets_no_error_message(monkeypatch):
    monkeypatch.setattr("click.echo", closed_pipe)
    monkeypatch.setattr("ptq.cli.complain", pytest.fail)
    assert command("recipes").exit_code == 1


def working_folder():
    yield os.getpid(), Path.cwd()


@needs_proc
def test_an_idle_child_has_left_the_working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    [(process, folder)] = isolated(working_folder)
    assert folder == tmp_path != Path(f"/proc/{process}/cwd").readlink()


@pytest.mark.slow
def test_redirected_output_is_utf8_whatever_the_code_page(tmp_path):
    net = Net(count=1)
    (path := tmp_path / "model.tflite").write_bytes(
        net.bytes(y=net.dense(net.input(4, name="图像")))
    )
    arguments = [sys.executable, "-m", "ptq", "inspect", path, "--json"]
    printed = subprocess.check_output(arguments, env=os.environ | {"PYTHONIOENCODING": "cp1252"})
    assert list(json.loads(printed.decode())["signatures"][0]["inputs"]) == ["图像"]
