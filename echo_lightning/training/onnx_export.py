"""Export of a model's network to one ONNX file, which is verified with onnxruntime."""

import io
import logging
import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr
from copy import deepcopy
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from echo_lightning.console import print_rank_zero
from echo_lightning.errors import UserError, require
from echo_lightning.training import onnx_metadata
from echo_lightning.training.checkpoint import open_atomically
from echo_lightning.training.export_spec import ExportSpec

if TYPE_CHECKING:
    from torch.onnx import ONNXProgram

    from echo_lightning.training.module import EchoModule

Destination = str | Path | io.BytesIO | None

REQUIRED_PACKAGES = ("onnx", "onnxruntime", "onnxscript")
INPUT_NAMES = ("frames", "valid")
OPSET_VERSION = 18
TRACING_BATCH_SIZE = 2  # torch would treat a size of 1 as static
VERIFICATION_BATCH_SIZES = (1, 3)
TOLERANCE = 1e-3  # absolute, in the unit of each output


class ExportedNetwork(nn.Module):
    """The function of `spec`, with the parameters of `model` and positional outputs."""

    def __init__(self, model: nn.Module, spec: ExportSpec) -> None:
        super().__init__()
        self.model = model
        self.spec = spec

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        outputs = self.spec.compute_outputs(*inputs)
        return tuple(outputs[name] for name in self.spec.outputs)


@torch.no_grad()
def export_model(
    model: "EchoModule", destination: Destination, input_sample: Any = None, **options: Any
) -> "ONNXProgram":
    """Export a float32 CPU copy of `model` in eval mode, verify it, and only then write it.

    Args:
        model: The model, which is not modified.
        destination: A path, which is replaced atomically; a buffer; or None to write nothing.
        input_sample: A further batch to verify: a tensor for each of the graph's inputs.
        **options: Arguments of `torch.onnx.export`, such as `opset_version`.

    Raises:
        UserError: If the `onnx` extra is missing, the model cannot be exported, or an output of
            onnxruntime differs from torch's by more than `TOLERANCE`.
    """
    require_onnx_packages()
    require(options.get("dynamo", True), "to_onnx does not support dynamo=False; omit it")
    model = deepcopy(model).cpu().float().eval()
    spec = model.get_export_spec()
    network = ExportedNetwork(model, spec).eval()
    batches = [spec.create_example_inputs(model.inputs, size) for size in VERIFICATION_BATCH_SIZES]
    if input_sample is not None:
        batches.append(_convert_input_sample(input_sample, batches[0]))
    # This precedes tracing, which would fill a model's caches of constants with fake tensors.
    expected_outputs = [network(*batch) for batch in batches]

    example = spec.create_example_inputs(model.inputs, TRACING_BATCH_SIZE)
    program = _convert_network(network, example, options)
    graph = program.model.graph
    input_names = [str(value.name) for value in graph.inputs]
    output_names = [str(value.name) for value in graph.outputs]
    _remove_debug_information(program)
    program.model.metadata_props.update(
        onnx_metadata.create_metadata(model, spec, input_names, output_names)
    )
    with _report_failure("the graph cannot be serialized; one ONNX file holds at most 2 GB"):
        content = program.model_proto.SerializeToString()
    difference = verify_outputs(content, batches, expected_outputs)

    if isinstance(destination, str | os.PathLike):
        path = Path(destination).expanduser()
        with _report_failure(f"{path} could not be written"), open_atomically(path) as file:
            file.write(content)
    elif destination is not None:
        destination.write(content)
    sizes = " and ".join(str(len(batch[0])) for batch in batches)
    print_rank_zero(f"onnxruntime differs from torch by {difference:.1e} at batch sizes {sizes}")
    print_rank_zero(f"Outputs: {', '.join(output_names)}\nOutside the graph:")
    for stage in onnx_metadata.list_external_stages(model, spec):
        print_rank_zero(f"  {stage}")
    return program


def require_onnx_packages() -> None:
    """Raise a `UserError` with the installation command if the `onnx` extra is missing."""
    missing_packages = [name for name in REQUIRED_PACKAGES if not find_spec(name)]
    require(
        not missing_packages,
        f"ONNX export requires {', '.join(missing_packages)}; "
        'run pip install "echo-lightning[onnx]"',
    )


def verify_outputs(
    content: bytes,
    batches: Sequence[Sequence[Tensor]],
    expected_outputs: Sequence[Sequence[Tensor]],
) -> float:
    """Run the serialized model `content` on each batch, and return the largest absolute error.

    Raises:
        UserError: If onnxruntime fails, or an output has a different shape, is not finite, or has
            an error above `TOLERANCE`.
    """
    import onnxruntime

    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = torch.get_num_threads()
    settings.log_severity_level = 4  # failures are raised as exceptions
    with _report_failure("onnxruntime cannot run the exported graph"):
        session = onnxruntime.InferenceSession(content, settings, ["CPUExecutionProvider"])
        names = [value.name for value in session.get_inputs()]
        feeds = [dict(zip(names, map(Tensor.numpy, batch), strict=True)) for batch in batches]
        actual_outputs = [session.run(None, feed) for feed in feeds]

    errors = []
    for actual_arrays, expected_tensors in zip(actual_outputs, expected_outputs, strict=True):
        outputs = zip(session.get_outputs(), actual_arrays, expected_tensors, strict=True)
        for output, actual, expected in outputs:
            require(
                expected.isfinite().all(),
                f"the model's {output.name} is not finite, so the export cannot be verified",
            )
            require(
                actual.shape == expected.shape,
                f"the exported {output.name} has shape {actual.shape}, but torch's has "
                f"{tuple(expected.shape)}; no file was written",
            )
            errors.append(float(np.abs(actual - expected.double().numpy()).max()))
            require(
                errors[-1] <= TOLERANCE,
                f"the exported {output.name} differs from torch's by {errors[-1]:.2g}, which "
                f"exceeds {TOLERANCE}; no file was written",
            )
    return max(errors)


def _convert_input_sample(input_sample: Any, example: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """Return `input_sample` as CPU tensors, which must match `example` except in batch size."""
    tensors = input_sample if isinstance(input_sample, tuple | list) else [input_sample]

    def describe_tensor(tensor: Any) -> str:
        if not isinstance(tensor, Tensor):
            return type(tensor).__name__
        return f"(N, {', '.join(map(str, tensor.shape[1:]))}) {tensor.dtype}"

    actual = " and ".join(map(describe_tensor, tensors))
    expected = " and ".join(map(describe_tensor, example))
    require(actual == expected, f"input_sample must be {expected}, or None; got {actual}")
    return tuple(tensor.cpu() for tensor in tensors)


def _convert_network(
    network: ExportedNetwork, example: tuple[Tensor, ...], options: dict[str, Any]
) -> "ONNXProgram":
    """Trace `network` on `example` with a dynamic batch axis, and translate it to ONNX."""
    from echo_lightning.training.onnx_operators import TRANSLATIONS

    defaults: dict[str, Any] = {
        "input_names": INPUT_NAMES[: len(example)],
        "output_names": list(network.spec.outputs),
        "opset_version": OPSET_VERSION,
        "dynamic_shapes": (tuple({0: "batch"} for _ in example),),
        "custom_translation_table": TRANSLATIONS,
        "verbose": False,
    }
    message = f"{type(network.model).__name__} cannot be exported with a dynamic batch size"
    with _report_failure(message), _suppress_exporter_output():
        program = torch.onnx.export(network, example, **defaults | options)
    assert program
    return program


def _remove_debug_information(program: "ONNXProgram") -> None:
    """Remove the exporter's annotations, which contain stack traces with this machine's paths."""
    for graph in (*program.model.graphs(), *program.model.functions.values()):
        nodes = list(graph)
        values = [value for node in nodes for value in (*node.inputs, *node.outputs) if value]
        items: list[Any] = [graph, *nodes, *values]
        for item in items:
            item.metadata_props.clear()
            item.doc_string = None


@contextmanager
def _report_failure(message: str) -> Iterator[None]:
    """Convert any exception to a `UserError` with `message` and the start of its root cause."""
    try:
        yield
    except Exception as error:  # the libraries' exceptions have no common base class
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        summary = " ".join(str(cause).strip().splitlines()[:2])
        raise UserError(f"{message} ({type(cause).__name__}: {summary})") from error


@contextmanager
def _suppress_exporter_output() -> Iterator[None]:
    """Hide the exporter's warnings about its own internals, and its dump of a failed graph."""
    disabled_level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(disabled_level)
