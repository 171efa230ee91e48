"""Writing a run as an ONNX file or a torch.export program."""

import json
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.export import Dim, ExportedProgram

from ... import __version__
from ..._checks import check_choice
from ..._extras import require_extra
from ..._files import check_replaceable, replace_atomically
from ..._modules import copy_module
from .serving import ServingModule, ServingOutputs, verify_export

if TYPE_CHECKING:
    from .run import Run

type ExportedFunction = Callable[[Tensor], Sequence[Tensor]]

_PRODUCER = "ossdg_components"
_ONNX_OPSET = 20
_MAX_ONNX_BYTES = 2**31 - 2**24  # protobuf's limit, less room for the graph


def export_run(run: Run, path: Path) -> None:
    check_choice("the suffix of an export's path", path.suffix.lower(), (".onnx", ".pt2"))
    if path.suffix.lower() == ".onnx":
        check_replaceable(path, "an ONNX export", _is_onnx_export)
        _check_onnx_requirements(run)
        write_file = _write_onnx
    else:
        check_replaceable(path, "a torch.export program", _is_program_export)
        write_file = _write_program
    classifier = copy_module(run.classifier).cpu().eval().requires_grad_(False)
    for parameter in classifier.parameters():  # torch.export saves only contiguous weights whole
        parameter.data = parameter.data.contiguous()
    metadata = {
        "class_names": run.class_names,
        "threshold": float(classifier.threshold),
        "image_size": run.preprocessing.size,
        "value_range": run.preprocessing.value_range,
    }
    with replace_atomically(path) as temporary_path:
        try:
            program = _trace_program(ServingModule(classifier, run.preprocessing))
            encoded_metadata = {name: json.dumps(value) for name, value in metadata.items()}
            run_file = write_file(program, encoded_metadata, temporary_path)
            verify_export(run_file, classifier, run.preprocessing)
        except OSError:
            raise
        except Exception as error:  # the exporters' and the runtime's errors share no base class
            cause = error.__cause__ or error
            raise ValueError(f"Cannot export the run to {path}: {cause!s:.600}") from error
        del run_file  # Windows cannot rename a file that a session holds open


def _trace_program(module: ServingModule) -> ExportedProgram:
    size = module.preprocessing.size
    # Distinct sizes above 1, so that no dimension is specialised or tied to another.
    images = torch.zeros(2, size + 3, size + 5, 3, dtype=torch.uint8)
    dimensions = dict.fromkeys(range(3), Dim.DYNAMIC)
    with torch.autocast("cpu", enabled=False):
        program = torch.export.export(module, (images,), dynamic_shapes=(dimensions,))
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it holds paths of the exporting machine
    return program


def _check_onnx_requirements(run: Run) -> None:
    with require_extra("export"):
        import onnxruntime  # noqa: F401
        import onnxscript  # noqa: F401

    if (size := sum(t.nbytes for t in run.classifier.state_dict().values())) > _MAX_ONNX_BYTES:
        raise ValueError(
            f"One ONNX file holds at most 2 GiB, and the weights take {size / 2**30:.1f} GiB. "
            "Export to a path that ends in .pt2."
        )


def _write_onnx(program: ExportedProgram, metadata: dict[str, str], path: Path) -> ExportedFunction:
    import onnxruntime
    from onnxscript import ir

    exported = torch.onnx.export(
        program,
        input_names=["images"],
        output_names=ServingOutputs._fields,
        opset_version=_ONNX_OPSET,
        verbose=False,
    )
    assert exported is not None
    model = exported.model
    dimensions = zip(model.graph.inputs[0].shape or (), ("N", "H", "W"), strict=False)
    exported.rename_axes({str(dimension): name for dimension, name in dimensions})
    for node in model.graph.all_nodes():
        node.metadata_props.clear()
    model.producer_name, model.producer_version = _PRODUCER, __version__
    model.metadata_props.update(metadata)
    ir.save(model, path, format="protobuf")
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])

    def run_session(images: Tensor) -> list[Tensor]:
        return [torch.from_numpy(array) for array in session.run(None, {"images": images.numpy()})]

    return run_session


def _write_program(
    program: ExportedProgram, metadata: dict[str, str], path: Path
) -> ExportedFunction:
    program.example_inputs = None  # they would be stored as a pickle
    with path.open("wb") as file:  # given a path, the archive would record its temporary name
        torch.export.save(program, file, extra_files=metadata | {_PRODUCER: __version__})
    with path.open("rb") as file:
        module: ExportedFunction = torch.export.load(file).module()
    return module


def _is_onnx_export(path: Path) -> bool:
    with path.open("rb") as file:  # producer_name is protobuf field 2, after the 2-byte ir_version
        return file.read(64)[2:].startswith(bytes((0x12, len(_PRODUCER))) + _PRODUCER.encode())


def _is_program_export(path: Path) -> bool:
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return any(name.endswith(f"/extra/{_PRODUCER}") for name in archive.namelist())
