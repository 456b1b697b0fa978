"""Runs a case in ONNX Runtime, through the execution provider of the installed Python package."""

import onnxruntime
import stream_executor.onnxruntime

from case import Verdict, compare

#: How many of ONNX's node tests have to pass. ONNX Runtime does not load all that the command runs.
MIN_NODES = 1530

onnxruntime.set_default_logger_severity(4)


def judge(device, case):
    """A session that cannot be made is a refusal, unless the error is ours. One that is made has to run."""
    if any(it.dtype.name == "bfloat16" for it in [*case.inputs.values(), *case.outputs.values()]):
        return Verdict("refused", "ONNX Runtime takes and gives no NumPy array of bf16")
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    try:
        session = stream_executor.onnxruntime.InferenceSession(
            case.model.SerializeToString(), options, device, precision=case.precision or "model"
        )
    except Exception as error:  # noqa: BLE001 - ONNX Runtime's errors have no other common class
        return Verdict("wrong" if "stream-executor [" in str(error) else "refused", str(error))
    try:
        outputs = session.run(None, case.inputs)
    except Exception as error:  # noqa: BLE001
        return Verdict("wrong", str(error))
    names = [port.name for port in session.get_outputs()]
    return compare(case, dict(zip(names, outputs, strict=True)))
