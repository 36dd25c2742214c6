"""`ptq export` to C++ and to a stripped file."""

import os
import re
import shutil
import subprocess
from functools import cache

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter

from ptq.errors import CheckError, Error
from ptq.export.firmware import source
from ptq.export.firmware.names import checked_symbol
from ptq.export.formats import export_model
from ptq.formats import model_bytes, read_model, writer
from ptq.graph import Operator
from ptq.graph.buffers import Stored
from ptq.graph.calls import renumber_callees
from tests.builder import Net, small_cnn
from tests.evaluation.pairs import command
from tests.firmware.micro import needs_micro, stored_outputs
from tests.judges import outputs
from tests.ops.cases import CASES
from tests.shortcuts import quantized

needs_compiler = pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")
MICRO = ("--target", "tflite-micro")


@cache
def cnn_result():
    model, data = small_cnn(count=2)
    return quantized(model, "int8-static", data, target="tflite-micro", io="int8")


@cache
def cnn():
    return cnn_result().to_bytes()


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / "in.tflite").write_bytes(cnn())
    monkeypatch.chdir(tmp_path)
    return tmp_path


def export(*flags):
    return command("export", "in.tflite", "-o", *flags)


def compiled(*arguments):
    flags = "-std=c++11 -Wall -Wextra -Wpedantic -Werror".split()  # noqa: SIM905
    done = subprocess.run(["g++", *flags, *arguments], capture_output=True, errors="replace")
    assert done.returncode == 0, done.stderr


_FIRMWARE = """
#include <stdio.h>
#include "net.h"
#include "net.h"
#define ADD(name) int Add##name() { return fprintf(stderr, #name " "); }
struct Resolver { ADD(Add) ADD(AveragePool2D) ADD(Conv2D) ADD(DepthwiseConv2D) ADD(FullyConnected)
                  ADD(Mean) ADD(Mul) ADD(Reshape) ADD(Softmax) };
int main() {
  Resolver resolver;
  g_net_register_ops(resolver);
  fprintf(stderr, "%u %u %d %d %a %d", g_net_op_count, g_net_arena_size, g_net_input0_shape[3],
          g_net_output0_count, g_net_input0_scale, g_net_input0_zero_point);
  fwrite(g_net, 1, g_net_size, stdout);
  return reinterpret_cast<size_t>(g_net) % 16;
}
"""


@needs_compiler
@needs_micro
def test_a_firmware_gets_the_model_its_operators_and_an_arena_that_suffices(folder):
    assert export("net.cc", "--name", "g_net", "--strip", *MICRO).exit_code == 0
    (folder / "main.cc").write_text(_FIRMWARE)
    compiled("main.cc", "net.cc", "-o", "firmware")
    done = subprocess.run([folder / "firmware"], capture_output=True, check=True)
    *methods, count, arena, channels, classes, scale, zero = done.stderr.decode().split()
    kinds = {op.kind.replace("_", "") for op in read_model(cnn()).operators}
    assert [method.upper() for method in methods] == sorted(kinds)
    form = read_model(cnn()).subgraphs[0].inputs[0].form
    assert (count, channels, classes) == (str(len(kinds)), "3", "10")
    assert (float.fromhex(scale), int(zero)) == (form.step, form.zero)
    assert stored_outputs(done.stdout, int(arena)) == stored_outputs(cnn())


_NAMES = [
    *(
        "a */ b /* c",
        "ends\\",
        "what??/",
        "\"'",
        "größe 名前 \u202e",
        "class",
        "a.b",
        "a-b",
        "a_b_7",
    ),
    *("2nd", "", "x\nint oops = ;\r", "\0"),
]


@needs_compiler
def test_names_stay_text(folder):
    net = Net()
    inputs = [net.input(2, name=name) for name in _NAMES] + [net.input(name="scalar")]
    y = net.op("ADD_N", inputs)
    net.operators += [Operator("CUSTOM", [y], [], custom_code=name) for name in _NAMES]
    exported = export_model(net.bytes(**dict.fromkeys(_NAMES, y)), name := '9 "é??\\\n.cc')
    shutil.copy(exported.paths[1], "header.h")
    (folder / "main.cc").write_text('#include "header.h"\nint n = model_9_e_input_class_index;\n')
    compiled("-fsyntax-only", "main.cc", name)
    header = (folder / "header.h").read_text()
    assert "größe 名前" in header and "model_9_e_input_2nd_index = 9;" in header
    assert not any(text in header for text in ("*/", "??", "\\\n", "\u202e"))
    assert sum("register the custom operator" in each for each in exported.warnings) == len(_NAMES)


def array_of(path):
    body = path.read_text().partition("{")[2]
    return bytes(int(word[:-1], 16) for word in body.split()[:-1])


def test_without_strip_the_array_is_the_file(folder):
    result = export("log.cpp")
    assert (array_of(folder / "log.cpp"), result.stderr) == (cnn(), "")
    assert "log_model_size" in (folder / "log.h").read_text()


def test_a_result_exports_for_its_own_target(folder):
    export("a.cc", "--strip", "--name", "net", *MICRO)
    exported = cnn_result().export("b.cc", name="net", strip=True)
    assert exported.paths == ["b.cc", "b.h"] and "LiteRT" in exported.warnings[0]
    assert all(
        (folder / f"a.{s}").read_text() == (folder / f"b.{s}").read_text() for s in ("cc", "h")
    )


def test_buffers_outside_the_flatbuffer_are_brought_in(folder, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(writer, "INLINE_LIMIT", 100)
        outside = model_bytes(read_model(cnn()))
    export_model(outside, "net.cc")
    assert array_of(folder / "net.cc") == cnn() != outside


def test_the_header_counts_variables_and_names_irregular_methods(folder):
    for case, text in {
        "READ_VARIABLE": "model_variable_count = 1;",
        "WHILE": "AddAdd();\n  resolver.AddFullyConnected();\n  resolver.AddLess();",
        "UNIDIRECTIONAL_SEQUENCE_LSTM": "AddUnidirectionalSequenceLSTM()",
        "GATHER_ND": "AddGatherNd()",
        "PADV2": "AddPadV2()",
    }.items():
        export_model(model_bytes(CASES[case](Net(count=1))), "model.cc")
        assert text in (folder / "model.h").read_text()


def _dynamic():
    net = Net()
    return quantized(net.bytes(y=net.dense(net.input(1, 64), 128)), "int8-dynamic")


def _with_operator(kind, code=None):
    net = Net()
    y = net.op(kind, [net.input(4)])
    net.operators[0].custom_code = code
    return net.bytes(y=y)


@pytest.mark.parametrize(
    ("model", "flags", "cause"),
    [
        (lambda: _dynamic().to_bytes(), "net.cc", "integer weights with float activations"),
        (lambda: _dynamic().to_bytes(), "net.cc --strip --target litert", "--target tflite-micro"),
        (lambda: _dynamic().to_bytes(), "s.tflite --strip --target cmsis-nn", "cmsis-nn"),
        (lambda: _with_operator("GELU"), "net.cc", "GELU"),
        (lambda: _with_operator("CUSTOM", "FlexErf"), "net.cc", "custom operator"),
        (cnn, "net.cc --target ethos-u55", "Vela has not compiled"),
    ],
)
def test_what_will_not_run_is_not_written(folder, model, flags, cause):
    (folder / "in.tflite").write_bytes(model())
    result = export(*flags.split())
    assert (result.exit_code, [path.name for path in folder.iterdir()]) == (1, ["in.tflite"])
    assert cause in result.stderr


def test_a_target_that_runs_the_model_lifts_the_refusal(folder):
    with pytest.raises(CheckError, match="will not run"):
        (result := _dynamic()).export("net.cc")
    assert not result.export("s.tflite", strip=True).warnings
    (folder / "app.yaml").write_text("{extends: litert, microcontroller: true}")
    export_model(result.to_bytes(), "net.cc", target="app.yaml")
    assert array_of(folder / "net.cc") == result.to_bytes()


@needs_micro
def test_a_model_stripped_for_micro_is_for_micro_alone(folder):
    result = export("small.tflite", "--strip", *MICRO)
    small = (folder / "small.tflite").read_bytes()
    assert len(small) < len(cnn()) - 700 and b"serving_default" not in small
    assert stored_outputs(small) == stored_outputs(cnn())
    assert "LiteRT can no longer load" in result.stderr
    with pytest.raises(ValueError, match="zero_point"):
        Interpreter(model_content=small)
    assert command("inspect", "small.tflite", *MICRO).exit_code == 0
    assert "was stripped" in command("inspect", "small.tflite", "--target", "litert").stdout
    assert not export_model(small, "again.tflite", strip=True, target="litert").warnings
    Interpreter("again.tflite").allocate_tensors()


@needs_micro
def test_stripping_keeps_state_and_is_silent_where_litert_still_loads(folder):
    for case in ("READ_VARIABLE", "UNIDIRECTIONAL_SEQUENCE_LSTM", "WHILE"):
        content = model_bytes(CASES[case](Net(count=1)))
        assert not export_model(content, "s.tflite", strip=True, target="tflite-micro").warnings
        assert stored_outputs((folder / "s.tflite").read_bytes()) == stored_outputs(content)
        Interpreter("s.tflite").allocate_tensors()


@needs_micro
def test_a_signature_that_would_keep_the_model_from_loading_is_dropped(folder):
    first, second = CASES["WHILE"](Net(count=1)), CASES["MEAN"](Net(count=1))
    want = stored_outputs(model_bytes(first))
    second.signatures[0].key = "mean"
    renumber_callees(first, {1: 2, 2: 3})
    first.subgraphs[1:1], first.signatures[1:] = second.subgraphs, second.signatures
    [warning] = export_model(model_bytes(first), "s.tflite", strip=True, target=MICRO[1]).warnings
    assert "lacks 'mean'" in warning and stored_outputs((folder / "s.tflite").read_bytes()) == want
    for strip in (False, True):
        [warning] = export_model(model_bytes(first), "net.cc", strip=strip).warnings
        assert "lacks 'mean'" in warning and stored_outputs(array_of(folder / "net.cc")) == want


def test_litert_keeps_signatures_and_metadata(folder):
    model, data = read_model(cnn()), small_cnn(count=2)[1]
    model.metadata.append(("labels", Stored(b"cat and dog")))
    assert not export_model(model_bytes(model), "s.tflite", strip=True).warnings
    small = (folder / "s.tflite").read_bytes()
    assert b"cat and dog" in small and b"logits" not in small and b"logits" in cnn()
    assert np.array_equal(outputs(small, data)["y"], outputs(cnn(), data)["y"])


@needs_compiler
def test_what_the_c_library_declares_is_no_name_for_the_array():
    headers = "ctype locale math setjmp signal stdio stdlib string time".split()  # noqa: SIM905
    program = "".join(f"#include <{name}.h>\n" for name in headers)
    text = subprocess.check_output(["g++", "-xc", "-std=c99", "-E", "-"], input=program, text=True)
    functions = set(re.findall(r"\b([a-z]\w*) ?\(", text)) - {"void", "int", "sizeof"}
    assert len(functions) > 250
    for name in [*functions, "index", "y1", "stdin", "int8_t", "write", "EOF"]:
        with pytest.raises(Error, match="C's library"):
            checked_symbol(name)
    for name in ("stream", "logits", "sine", "island", "MODEL", "g_model", "kws_t"):
        assert checked_symbol(name) == name


def test_compressed_weights_are_not_stripped():
    (model := read_model(cnn())).metadata.append(("COMPRESSION_METADATA", Stored(b"tables")))
    with pytest.raises(Error, match="compressed weights"):
        export_model(model_bytes(model), "s.tflite", strip=True)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("a.cc --name 2nd", "try --name model_2nd"),
        ("a.cc --name a-b", "is no C++ name"),
        ("a.cc --name é", "is no C++ name"),
        ("a.cc --name=", "is no C++ name"),
        ("a.cc --name class", "means something else"),
        ("a.cc --name log", "C's library, with which the firmware would not compile or link; try"),
        ("a.onnx --name a", "--name is that of"),
        ("a.onnx --strip", "--strip is for"),
        ("a.tflite", "add --strip"),
        ("a.h", "name a .cc file"),
        ("in.tflite --strip", "is an input"),
        ("link.cc", "link.h is an input"),
        ("chip.cc --target chip.h", "chip.h is an input"),
        ("folder.cc", "not a regular file"),
        ("a.cc --strip --target ethos-u55", "Vela has to read"),
        ("a.cc --target micro", "tflite-micro"),
    ],
)
def test_bad_input_writes_nothing(folder, flags, message):
    os.link("in.tflite", "link.h")
    (folder / "chip.h").write_text("extends: tflite-micro")
    (folder / "folder.h").mkdir()
    before = set(folder.iterdir())
    result = export(*flags.split())
    assert (result.exit_code, set(folder.iterdir())) == (2, before)
    assert message in result.stderr and (folder / "in.tflite").read_bytes() == cnn()


def test_a_full_disk_leaves_both_old_files(folder, monkeypatch):
    def fail(file, *_):
        file.write(b"half")
        raise OSError(28, "No space left on device")

    export("net.cc", "--name", "old")
    before = {path: path.read_bytes() for path in folder.iterdir()}
    monkeypatch.setattr(source, "write_array", fail)
    assert "No space left" in export("net.cc", "--name", "fresh").stderr
    assert {path: path.read_bytes() for path in folder.iterdir()} == before
