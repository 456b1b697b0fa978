"""The execution provider, in an ONNX Runtime that has not been changed."""

import ctypes
import json
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import stream_executor.onnxruntime as provider
from models import (
    DECODER,
    DENSE,
    SELECTING,
    assert_close,
    assert_leaks_nothing,
    dense,
    expected,
    parse,
    random,
    run_python,
)


def without_fallback():
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    return options


def launches(model, inputs, device, tmp_path):
    """Checks one run, and gives its nodes in order. Each partition of ours is `ours`."""
    options = onnxruntime.SessionOptions()
    options.enable_profiling = True
    options.profile_file_prefix = str(tmp_path / "profile")
    session = provider.InferenceSession(model, options, device)
    outputs = session.run(None, inputs)
    for found, wanted in zip(outputs, expected(model, inputs).values(), strict=True):
        assert_close(found, wanted)
    events = json.loads(Path(session.end_profiling()).read_text())
    ops = [it["args"]["op_name"] for it in events if it["name"].endswith("_kernel_time")]
    return ["ours" if op.startswith(provider.NAME) else op for op in ops if "Memcpy" not in op]


def test_a_model_runs_at_any_shape_with_no_fallback(device):
    session = provider.InferenceSession(DENSE, without_fallback(), device)
    assert session.get_providers()[0] == provider.NAME
    for batch in (3, 0, 70):
        assert_close(session.run(None, {"x": random(batch, 8)})[0], dense(random(batch, 8)))


def test_a_shape_that_depends_on_data_is_left_to_onnx_runtime(device, tmp_path):
    for rows in (5, 30):
        ops = launches(SELECTING, {"x": random(rows, 8)}, device, tmp_path)
        assert ops == ["ours", "NonZero", "ours"]
    with pytest.raises(Exception, match="fallback to CPU EP has been explicitly disabled"):
        provider.InferenceSession(SELECTING, without_fallback(), device)


def test_a_computed_length_is_left_and_a_partition_with_no_product_is_not_made(device, tmp_path):
    model = parse(
        """(float[2, 8] x) => (float[n] y) <float zero = {0}, float step = {1}> {
            h = MatMul(x, w)
            top = ReduceMax<keepdims = 0>(h)
            steps = Range(zero, top, step)
            y = Sin(steps)
        }""",
        w=random(8, 8),
    )
    assert launches(model, {"x": random(2, 8)}, device, tmp_path) == ["ours", "Range", "Sin"]


def test_parallel_branches_around_unsupported_nodes_share_two_partitions(device, tmp_path):
    model = parse(
        """(float[3, 3] x) => (float[3, 3] y) {
            a = MatMul(x, x)  da = Det(a)  sa = Mul(a, da)  ra = MatMul(sa, x)
            b = MatMul(x, w)  db = Det(b)  sb = Mul(b, db)  rb = MatMul(sb, x)
            y = Add(ra, rb)
        }""",
        w=random(3, 3, seed=1),
    )
    assert launches(model, {"x": random(3, 3)}, device, tmp_path) == ["ours", "Det", "Det", "ours"]


def test_a_node_that_nothing_reads_makes_no_partition(device, tmp_path):
    model = parse("(float[3, 3] x) => (float y) { y = Det(x)  unused = MatMul(x, x) }")
    assert "ours" not in launches(model, {"x": random(3, 3)}, device, tmp_path)


def test_a_function_with_a_subgraph_and_a_training_mode_are_left(device):
    model = parse(
        """(float[4, 3] x, float ratio, bool trains) => (float[4, 3] y) {
            rows = SplitToSequence(x)
            mapped = SequenceMap<body = row (float[1, 3] a) => (float[1, 3] b) { b = MatMul(a, w) }>(rows)
            joined = ConcatFromSequence<axis = 0>(mapped)
            product = MatMul(joined, w)
            y = Dropout(product, ratio, trains)
        }""",
        w=random(3, 3),
    )
    inputs = {"x": random(4, 3), "ratio": np.array(0.5, np.float32), "trains": np.array(True)}
    (y,) = provider.InferenceSession(model, device=device).run(None, inputs)
    kept = 2 * random(4, 3) @ random(3, 3) @ random(3, 3)
    assert_close(np.where(y == 0, kept, y), kept)


@pytest.mark.parametrize(
    ("count", "is_taken"), [("Identity(given)", False), ("Abs(given)", False), ("Size(x)", True)]
)
def test_a_loop_is_left_if_its_count_is_a_number_from_an_input(device, tmp_path, count, is_taken):
    model = parse(
        f"""(float[n, 3] x, int64 given) => (float[n, 3] y) {{
            count = {count}
            start = MatMul(x, w)
            y = Loop<body = step (int64 i, bool goes, float[n, 3] a) => (bool on, float[n, 3] b) {{
                on = Identity(goes)  b = Neg(a)
            }}>(count, "", start)
        }}""",
        w=random(3, 3),
    )
    ops = launches(model, {"x": random(3, 3), "given": np.array(5)}, device, tmp_path)
    assert "ours" in ops
    assert ("Loop" not in ops) == is_taken


SINE_IN_A_BRANCH = """If(flag) <
    then_branch = a () => (float[n, 8] s) { s = Sin(kept) },
    else_branch = b () => (float[n, 8] t) { t = Neg(kept) }>"""


@pytest.mark.parametrize("sine", ["Sin(kept)", SINE_IN_A_BRANCH], ids=["plain", "branch"])
def test_an_angle_keeps_its_bits_across_partitions(device, sine):
    model = parse(
        f"""(float[4, 8] x, bool[4] keep, bool flag) => (float[n, 8] y) {{
            angles = MatMul(x, w)  kept = Compress<axis = 0>(angles, keep)  y = {sine}
        }}""",
        w=random(8, 8),
    )
    inputs = {"x": 300 * random(4, 8), "keep": np.ones(4, bool), "flag": np.array(True)}
    (y,) = provider.InferenceSession(model, device=device, precision="f16").run(None, inputs)
    assert_close(y, expected(model, inputs)["y"], 1e-3)


def test_branches_and_every_kind_of_attribute_are_taken(device, tmp_path):
    model = parse(
        """(float[2, 1, 3] x, bool flag) => (float[2, 1, 1, 4] y) {
            y = If(flag) <
                then_branch = recurrent () => (float[2, 1, 1, 4] r) {
                    r = RNN<hidden_size = 4, activations = ["LeakyRelu"], activation_alpha = [0.25],
                            direction = "reverse">(x, w, u)
                },
                else_branch = filled () => (float[2, 1, 1, 4] t) {
                    s = Shape(x)
                    c = ConstantOfShape<value = float[1] {1.5}>(s)
                    a = Elu<alpha = 0.5>(x)
                    b = Mul(a, c)
                    k = Transpose<perm = [0, 2, 1]>(w)
                    p = MatMul(b, k)
                    axes = Constant<value_ints = [1]>()
                    t = Unsqueeze(p, axes)
                }>
        }""",
        w=random(1, 4, 3),
        u=random(1, 4, 4),
    )
    passes_captured_values = int(onnxruntime.__version__.split(".")[1]) >= 27
    for flag in (True, False):
        ops = launches(model, {"x": random(2, 1, 3), "flag": np.array(flag)}, device, tmp_path)
        if passes_captured_values:
            assert ops == ["ours"]
        else:
            assert "If" in ops


def test_options_choose_the_precision_and_a_wrong_one_is_named(device):
    session = provider.InferenceSession(DENSE, device=device, precision="f16", tuning_budget=0.5)
    (y,) = session.run(None, {"x": random(5, 8)})
    assert_close(y, dense(random(5, 8)), 1e-2)
    assert np.array_equal(y, y.astype(np.float16))
    for options, cause in [
        ({"precison": "f16"}, "`precison`.* unknown"),
        ({"max_shapes": "x"}, "a count"),
    ]:
        with pytest.raises(Exception, match=cause):
            provider.InferenceSession(DENSE, device=device, **options)


def test_the_option_device_overrides_the_listed_one(device):
    listed = {it.ep_metadata["device"].partition(":")[0]: it for it in provider.ep_devices()}
    for added_for, computing in [("cpu", device), (device.partition(":")[0], "cpu")]:
        options = without_fallback()
        options.add_provider_for_devices([listed[added_for]], {"device": computing})
        (y,) = onnxruntime.InferenceSession(DENSE, options).run(None, {"x": random(5, 8)})
        assert_close(y, dense(random(5, 8)))


def test_a_runs_error_has_our_code_and_cause_and_the_session_goes_on(device):
    graph = "(float[a, b] x, float[c, d] w) => (float[a, d] y) { y = MatMul(x, w) }"
    session = provider.InferenceSession(parse(graph), device=device)
    with pytest.raises(Exception, match=r"stream-executor \[invalid-program\].*check the model"):
        session.run(None, {"x": random(2, 3), "w": random(4, 5)})
    (y,) = session.run(None, {"x": random(2, 3), "w": random(3, 5)})
    assert_close(y, random(2, 3) @ random(3, 5))


def test_the_log_goes_to_onnx_runtimes_logger(device, capfd):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 1
    options.logid = "the session"
    provider.InferenceSession(SELECTING, options, device)
    assert re.search("the session.*leaving `NonZero`", capfd.readouterr().err)


def test_eight_threads_run_one_session(device):
    session = provider.InferenceSession(SELECTING, device=device, max_shapes=2)
    cases = [{"x": random(4 + seed % 3, 8, seed=seed)} for seed in range(8)]

    def work(inputs):
        wanted = expected(SELECTING, inputs)["y"]
        for _ in range(10):
            assert_close(session.run(None, inputs)[0], wanted)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, cases))


def test_a_hundred_thousand_runs_leave_memory_flat(device):
    session = provider.InferenceSession(DENSE, device=device)
    inputs = {"x": random(1, 8)}
    assert_leaks_nothing(lambda: session.run(None, inputs))


@pytest.mark.parametrize("is_shared", [True, False])
def test_a_decoders_cache_stays_on_the_device(gpu, is_shared):
    session = provider.InferenceSession(DECODER, without_fallback(), gpu)
    vendor = {"rocm": 0x1002, "cuda": 0x10DE}[gpu.partition(":")[0]]
    zeros = np.zeros((1, 1, 64, 16), np.float32)

    def on_device():
        return {
            it: onnxruntime.OrtValue.ortvalue_from_numpy(zeros, "gpu", 0, vendor) for it in "kv"
        }

    past = on_device()
    present = past if is_shared else on_device()
    cache = {"past_k": zeros, "past_v": zeros}
    for step in range(3):
        inputs = {"q": random(1, 1, 32, seed=step), "last": np.array([step], np.int32)}
        inputs |= {"k": random(1, 1, 16, seed=step), "v": random(1, 1, 16, seed=step + 9)}
        binding = session.io_binding()
        for name, value in inputs.items():
            binding.bind_cpu_input(name, value)
        binding.bind_output("y")
        for it in "kv":
            binding.bind_ortvalue_input(f"past_{it}", past[it])
            binding.bind_ortvalue_output(f"present_{it}", present[it])
        session.run_with_iobinding(binding)
        wanted = expected(DECODER, inputs | cache)
        cache = {"past_k": wanted["present_k"], "past_v": wanted["present_v"]}
        y, keys, _ = binding.copy_outputs_to_cpu()
        assert_close(y, wanted["y"])
        assert_close(keys, wanted["present_k"])
        past, present = present, past


def test_it_can_be_unregistered_and_registered_again(device):
    done = run_python(
        """
        import onnxruntime, stream_executor.onnxruntime as provider
        from models import DENSE, assert_close, dense, random
        for _ in range(2):
            (y,) = provider.InferenceSession(DENSE, device=sys.argv[1]).run(None, {"x": random(2, 8)})
            assert_close(y, dense(random(2, 8)))
            onnxruntime.unregister_execution_provider_library(provider.NAME)
        """,
        device,
    )
    assert done.returncode == 0, done.stderr


def test_an_old_onnx_runtime_is_refused():
    messages = []
    function = ctypes.CFUNCTYPE
    create_status = function(ctypes.c_void_p, ctypes.c_int, ctypes.c_char_p)(
        lambda _, message: messages.append(message.decode()) or 8
    )
    table = (ctypes.c_void_p * 1)(ctypes.cast(create_status, ctypes.c_void_p))
    version = ctypes.create_string_buffer(b"1.22.0")
    get_api = function(ctypes.c_void_p, ctypes.c_uint32)(
        lambda wanted: ctypes.addressof(table) if wanted <= 22 else None
    )
    get_version = function(ctypes.c_void_p)(lambda: ctypes.addressof(version))
    base = (ctypes.c_void_p * 2)(
        *(ctypes.cast(it, ctypes.c_void_p) for it in (get_api, get_version))
    )
    create = ctypes.CDLL(provider.library_path()).CreateEpFactories
    assert create(b"name", base, None, None, ctypes.c_size_t(0), None) == 8
    assert "needs ONNX Runtime 1.24 or later, and this is 1.22.0" in messages[0]
