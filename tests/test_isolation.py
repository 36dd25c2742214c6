import os
import signal
from pathlib import Path

import numpy as np
import pytest

from ptq.errors import DataError, Error
from ptq.formats import model_bytes, read_model
from ptq.graph import DType, Form
from ptq.isolation import RuntimeFailure, isolated
from ptq.runtime.backends import open_backend, run_real
from tests.builder import Net, small_cnn
from tests.reference.trials import MICRO


def run_on_zeros(backend, content):
    model = read_model(content)
    feed = {name: np.zeros(tensor.shape) for name, tensor in model.entries[0].inputs.items()}
    yield run_real(open_backend(backend, model), 0, feed)


def chatter():
    os.write(1, b"noise on the standard output\n")
    yield from (os.getpid(), np.arange(3))


def last_words():
    yield "first"
    os.write(2, b"out of \x1b[31mcheese\n")
    os.abort()


def complaint():
    yield
    raise DataError("too few samples")


def endless():
    while True:
        yield os.getpid()


def test_items_come_from_another_process_whatever_it_prints(capfd):
    process, values = isolated(chatter)
    assert process != os.getpid() and values.tolist() == [0, 1, 2]
    assert capfd.readouterr() == ("", "")


def test_an_abort_shows_its_reason_as_text():
    items = isolated(last_words)
    assert next(items) == "first"
    with pytest.raises(RuntimeFailure, match=r"died \(Abort.*out of \\x1b\[31mcheese"):
        next(items)


def test_an_error_of_ptq_keeps_its_class():
    with pytest.raises(DataError, match="too few samples"):
        list(isolated(complaint))


def test_the_child_ends_with_its_reader():
    items = isolated(endless)
    process = next(items)
    items.close()
    with pytest.raises(ProcessLookupError):
        os.kill(process, 0)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["litert-ref", MICRO])
def test_a_runtime_that_aborts_takes_down_only_the_child(backend):
    net = Net()
    x = net.input(4)
    y = net.binary("ADD", x, x)
    x.form, y.form = Form.per_tensor(DType.INT8, 1), Form.per_tensor(DType.INT8, 1e-9)
    with pytest.raises(RuntimeFailure, match=r"the runtime died \(Abort"):
        list(isolated(run_on_zeros, backend, net.bytes(y=y)))


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["litert", MICRO])
def test_a_refusal_names_the_operator(backend):
    net = Net()
    x = net.input(4)
    y = net.op("SIN", [x])
    x.form = y.form = Form.per_tensor(DType.INT8, 1)
    with pytest.raises(RuntimeFailure, match="SIN"):
        list(isolated(run_on_zeros, backend, model_bytes(net.model(y=y))))


def our_fault():
    yield {}["missing"]


def greedy():
    yield np.empty(1 << 60, np.uint8)


def killed():
    yield os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("work", "message"),
    [
        (our_fault, r"KeyError\('missing'\) at .*test_isolation.py:\d+.* fault in ptq"),
        (greedy, "^out of memory"),
        (killed, "^out of memory"),
    ],
)
def test_other_failures_are_not_the_runtimes(work, message):
    with pytest.raises(Error, match=message) as raised:
        list(isolated(work))
    assert not isinstance(raised.value, RuntimeFailure)


def run_file(path):
    yield from run_on_zeros("litert", path)
    yield os.getpid()


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs /proc")
def test_an_idle_child_has_let_go_of_the_model(tmp_path):
    (path := tmp_path / "model.tflite").write_bytes(small_cnn()[0])
    *_, process = isolated(run_file, path)
    assert str(path) not in Path(f"/proc/{process}/maps").read_text()
    assert path not in [link.readlink() for link in Path(f"/proc/{process}/fd").iterdir()]
