"""`load`, and runs on NumPy's arrays."""

import json
import logging
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import stream_executor as se
from models import (
    DENSE,
    SELECTING,
    assert_close,
    assert_leaks_nothing,
    dense,
    parse,
    random,
    run_python,
)
from safetensors.numpy import save_file
from stream_executor import errors

ROOT = Path(__file__).parents[3]


@pytest.fixture(scope="module")
def model(device):
    return se.load(DENSE, device)


def test_a_file_runs_at_any_shape(tmp_path, device):
    path = tmp_path / "model.onnx"
    path.write_bytes(DENSE)
    model = se.load(path, device=device)
    assert model.device.startswith(device)
    assert model.inputs == [se.Port("x", "f32", ["batch", 8])]
    for batch in (3, 0, 100, 3):
        x = random(batch, 8)
        assert_close(model.run({"x": x})["y"], dense(x))


def test_an_array_may_lie_in_any_way_and_have_any_float_type(model):
    x = random(6, 8).astype(ml_dtypes.bfloat16).astype(np.float32)
    misaligned = np.zeros(x.nbytes + 1, np.uint8)[1:].view(np.float32).reshape(x.shape)
    misaligned[:] = x
    frozen = x.copy()
    frozen.flags.writeable = False
    twins = [misaligned, frozen, np.asfortranarray(x), x[::-1].copy()[::-1], x.tolist()]
    twins += [x.astype(dtype) for dtype in (">f4", np.float64, ml_dtypes.bfloat16)]
    for twin in twins:
        assert_close(model.run({"x": twin})["y"], dense(x))
    assert_close(model.run({"x": np.broadcast_to(x[0], x.shape)})["y"], dense([x[0]] * 6))


def test_integers_are_converted_only_if_they_keep_their_value(device):
    model = se.load(
        parse("(int32 x, bool b) => (int32 y) { n = Neg(x)  y = Where(b, n, x) }"), device
    )
    assert_close(model.run({"x": 7, "b": True})["y"], np.array(-7, np.int32))
    for wrong in (2**31, 0.5, "7"):
        with pytest.raises(errors.InvalidDataError, match="`x` is .* does not fit the model's i32"):
            model.run({"x": wrong, "b": True})


def test_an_input_may_decide_a_shape_and_be_an_output(device):
    graph = "(float[6] x, int64[2] s) => (float[a, b] y, float[6] x) { y = Reshape(x, s) }"
    model = se.load(parse(graph), device)
    x = random(6)
    for shape in ([2, 3], [6, 1], model.upload([3, 2])):
        outputs = model.run({"x": x, "s": shape})
        assert_close(outputs["y"], x.reshape(np.asarray(shape)))
        assert_close(outputs["x"], x)


def test_the_phase_of_0_is_0_and_any_other_0_over_0_is_nan(device):
    graph = """(float[3] a, float[3] b) => (float[3] phase, float[3] ratio) {
        tangent = Div(a, b)  phase = Atan(tangent)  ratio = Div(a, b)
    }"""
    outputs = se.load(parse(graph), device).run({"a": [0, 1, 2], "b": [0, 0, 2]})
    assert_close(outputs["phase"], np.float32([0, np.pi / 2, np.pi / 4]))
    np.testing.assert_array_equal(outputs["ratio"], [np.nan, np.inf, 1])


def test_precision_rounds_the_work_and_keeps_the_types(device):
    x = random(5, 8)
    y = se.load(DENSE, device, precision="f16").run({"x": x})["y"]
    assert_close(y, dense(x), 1e-2)
    assert np.array_equal(y, y.astype(np.float16))


def test_a_program_takes_its_weights_and_keeps_its_state(tmp_path, device):
    def buffer(role):
        return {"dtype": "f32", "shape": [4], "role": role}

    roles = {"x": "input", "w": "constant", "sum": "state", "both": "inout", "y": "output"}
    thunks = [
        {
            "op": "map",
            "expr": "s + x * w",
            "inputs": {"s": "sum", "x": "x", "w": "w"},
            "out": "sum",
        },
        {"op": "map", "expr": "s", "inputs": {"s": "sum"}, "out": "y"},
        {"op": "map", "expr": "2 * b", "inputs": {"b": "both"}, "out": "both"},
    ]
    buffers = {name: buffer(role) for name, role in roles.items()}
    (tmp_path / "p.json").write_text(
        json.dumps({"version": 1, "buffers": buffers, "thunks": thunks})
    )
    x = random(4)
    w = random(4, seed=1)
    save_file({"w": w}, tmp_path / "w.safetensors")
    for weights in ({"w": w}, tmp_path / "w.safetensors", [str(tmp_path / "w.safetensors")]):
        model = se.load(tmp_path / "p.json", device, weights=weights)
        for count in (1, 2):
            outputs = model.run({"x": x, "both": x})
            assert_close(outputs["y"], count * x * w)
            assert_close(outputs["both"], 2 * x)
    with pytest.raises(errors.InvalidDataError, match=r"`x`.* is f32\[2, 2\]; give it as f32\[4\]"):
        model.run({"x": x.reshape(2, 2), "both": x})
    with pytest.raises(errors.InvalidDataError, match="`both`.* is missing"):
        model.run({"x": x})


def test_each_mistake_has_its_class_and_names_its_cause(model, device, tmp_path):
    mistakes = [
        (errors.FileError, "absent.onnx", lambda: se.load(tmp_path / "absent.onnx", device)),
        (errors.InvalidProgramError, "no ONNX model", lambda: se.load(b"text", device)),
        (errors.UnknownPlatformError, "tpu", lambda: se.load(DENSE, "tpu")),
        (
            errors.InvalidArgumentError,
            "f16 or bf16",
            lambda: se.load(DENSE, device, precision="f8"),
        ),
        (errors.InvalidArgumentError, "seconds", lambda: se.load(DENSE, device, tuning_budget=-1)),
        (errors.InvalidArgumentError, "'z' is no input", lambda: model.run({"z": 1})),
        (errors.InvalidArgumentError, "as a dict", lambda: model.run(random(2, 8))),
        (errors.InvalidArgumentError, "`device` is 0", lambda: se.load(DENSE, 0)),
        (errors.InvalidDataError, "`x` cannot be made", lambda: model.run({"x": [[1], [1, 2]]})),
        (errors.InvalidDataError, "`x`.* is missing", lambda: model.run({})),
        (errors.InvalidDataError, r"needs f32\[batch, 8\]", lambda: model.run({"x": random(2, 7)})),
        (
            errors.UnsupportedError,
            "NonZero",
            lambda: se.load(SELECTING, device).run({"x": random(2, 8)}),
        ),
    ]
    for kind, cause, call in mistakes:
        with pytest.raises(kind, match=cause):
            call()
    assert_close(model.run({"x": random(2, 8)})["y"], dense(random(2, 8)))


def test_every_error_code_has_a_class():
    source = (ROOT / "executor/src/base/error.rs").read_text()
    body = source[source.index("pub fn code") :].partition("\n    }\n")[0]
    assert set(re.findall(r'"([a-z-]+)"', body)) == {it.code for it in se.Error.__subclasses__()}


def test_the_log_goes_through_logging(device, caplog):
    with caplog.at_level(logging.INFO, "stream_executor"):
        se.load(DENSE, device).run({"x": random(2, 8)})
    (record,) = (it for it in caplog.records if it.getMessage().startswith("initialized the model"))
    assert (record.name, record.levelname) == ("stream_executor", "INFO")


def test_a_weight_that_overflows_in_16_bits_is_named(device, caplog):
    model = parse(
        "(float[1, 2] x) => (float[1, 2] y) { y = MatMul(x, w) }",
        w=np.full((2, 2), 7e4, np.float32),
    )
    se.load(model, device, precision="f16").run({"x": random(1, 2)})
    assert any(it.levelname == "WARNING" and "7e4" in it.getMessage() for it in caplog.records)


def test_devices_doctor_and_the_command(device):
    assert any(it.name.startswith(device) and it.problem is None for it in se.devices())
    diagnosis = se.doctor()
    command = [Path(sys.executable).with_name("stream-executor"), "doctor", "--json"]
    report = json.loads(subprocess.run(command, capture_output=True, check=False).stdout)
    assert diagnosis.checked == report["checked"] != []
    assert [it.code for it in diagnosis.findings] == [it["code"] for it in report["findings"]]
    assert "probe-failed" not in repr(diagnosis)


def test_eight_threads_share_a_model_at_more_shapes_than_it_keeps(device):
    model = se.load(DENSE, device, max_shapes=3)

    def work(thread):
        for call in range(40):
            x = random(1 + (thread + call // 10) % 5, 8, seed=100 * thread + call)
            assert_close(model.run({"x": x})["y"], dense(x))

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))


def test_a_hundred_thousand_calls_leave_memory_flat(model):
    inputs = {"x": random(1, 8)}
    assert_leaks_nothing(lambda: model.run(inputs))


LONG_CHAIN = """
    from models import parse, random
    sizes = range(8, 1500)
    nodes = " ".join(f"x{n + 1} = Pad(x{n}, pads)  s{n} = Softmax(x{n + 1})" for n in sizes)
    outputs = ", ".join(f"float[{n + 1}] s{n}" for n in sizes)
    graph = f"(float[8] x8) => ({outputs}) <int64[2] pads = {{0, 1}}> {{ {nodes} }}"
"""


def test_ctrl_c_stops_an_initialize_which_has_released_the_gil(device):
    done = run_python(
        LONG_CHAIN
        + """
    import logging, signal, threading, time
    import stream_executor as se
    model = se.load(parse(graph), sys.argv[1])
    logging.basicConfig(level=logging.INFO, stream=sys.stdout)

    def interrupt(main):
        # This thread runs only while the main one has released the GIL.
        while sys._current_frames()[main].f_code.co_name != "run":
            time.sleep(0.001)
        signal.raise_signal(signal.SIGINT)

    # A shell's background job starts with the signal ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    inputs = {"x8": random(8)}
    sys.setswitchinterval(1000)
    waiting = threading.Timer(0.01, interrupt, [threading.get_ident()])
    waiting.start()
    try:
        model.run(inputs)
    except KeyboardInterrupt:
        print("stopped")
    """,
        device,
    )
    assert "stopped" in done.stdout, done.stderr
    assert "initialized" not in done.stdout


def test_an_interpreter_may_exit_with_work_in_flight(device):
    done = run_python(
        """
        import threading
        import stream_executor as se
        from models import parse, random
        graph = "(float[128, 128] x) => (float[128, 128] y) { p = MatMul(x, x)  y = Tanh(p) }"
        model = se.load(parse(graph), sys.argv[1])
        has_run = threading.Semaphore(0)

        def work():
            while True:
                model.run({"x": random(128, 128)})
                has_run.release()

        for _ in range(4):
            threading.Thread(target=work, daemon=True).start()
        for _ in range(8):
            has_run.acquire()
        x = model.upload(random(128, 128))
        for _ in range(50):
            x = model.run({"x": x})["y"]
        """,
        device,
    )
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize("page", ["README.md", "docs/python.md", "docs/onnxruntime.md"])
def test_the_manuals_lines_work(tmp_path, page):
    text = (ROOT / page).read_text()
    (tmp_path / "model.onnx").write_bytes(
        parse(
            "(int64[1, n] input_ids) => (float[1, n, 4] y) { y = Gather(w, input_ids) }",
            w=random(9, 4),
        )
    )
    script = f"import os, numpy; os.chdir({str(tmp_path)!r}); ids = numpy.array([[1, 5]])\n"
    checks = {
        "model.run(": "assert outputs['y'].shape == (1, 2, 4)",
        "InferenceSession(": "assert session.get_providers()[0].startswith('StreamExecutor')",
        "torch.compile(": "torch.testing.assert_close(result, module(x))",
        "BackendTest(": "assert hasattr(OnnxBackendNodeModelTest, 'test_relu_cpu')",
    }
    for block in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        [check] = [check for call, check in checks.items() if call in block]
        if "torch" in block:
            pytest.importorskip("torch")
            script += "import torch; module = torch.nn.Linear(4, 2); x = torch.ones(1, 4)\n"
        script += f"{block}{check}\nprint('ran')\n"
    done = run_python(script)
    assert done.returncode == 0 and "ran" in done.stdout, done.stderr
