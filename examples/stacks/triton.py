"""Lays out a model repository, and starts the tritonserver that PyPI's nvidia-pytriton holds."""

import sys
import sysconfig
from pathlib import Path

from .processes import ENVIRONMENT, HOST, Processes
from .scenario import Replica

PACKAGES = Path(sysconfig.get_path("platlib"))
SERVER = PACKAGES / "pytriton/tritonserver"
STUB = SERVER / "python_backend_stubs" / sysconfig.get_python_version() / "triton_python_backend_stub"

# Triton's Python ignores PYTHONPATH. It takes its packages from the first python3 on the PATH.
MODEL = f"""import sys
sys.path.append({ENVIRONMENT["PYTHONPATH"]!r})
from stacks.services.triton_model import TritonPythonModel
"""
TENSORS = """max_batch_size: 4
input { name: "IN" data_type: TYPE_FP32 dims: 1 }
output { name: "OUT" data_type: TYPE_FP32 dims: 1 }
"""
BATCHED = """backend: "python"
instance_group { kind: KIND_CPU }
dynamic_batching { max_queue_delay_microseconds: 5000 }
"""
ENSEMBLE = """platform: "ensemble"
ensemble_scheduling {
  step {
    model_name: "ocr_detect" model_version: -1
    input_map { key: "IN" value: "IN" } output_map { key: "OUT" value: "boxes" }
  }
  step {
    model_name: "ocr_recognise" model_version: -1
    input_map { key: "IN" value: "boxes" } output_map { key: "OUT" value: "OUT" }
  }
}
"""


def lay_out(repository: Path, model: str) -> None:
    configs = {"ocr": ENSEMBLE, "ocr_detect": BATCHED, "ocr_recognise": BATCHED} if model == "ocr" else {model: BATCHED}
    for name, config in configs.items():
        folder = repository / name
        (folder / "1").mkdir(parents=True)
        (folder / "config.pbtxt").write_text(TENSORS + config)
        if config == BATCHED:
            (folder / "1/model.py").write_text(MODEL)


def link_backend(folder: Path) -> None:
    """The package keeps a stub for each Python, and the server wants one of them beside the backend."""
    folder.mkdir(parents=True)
    for file in [*(SERVER / "backends/python").glob("*.*"), STUB]:
        (folder / file.name).symlink_to(file)


def start(processes: Processes, replica: Replica, otlp: str) -> str:
    """Gives the server's URL. Its gRPC and metrics ports stay closed."""
    if not STUB.exists():
        sys.exit("Triton is not installed for this Python; `make stacks STACKS=triton` installs it.")
    folder, port = processes.folder / "triton" / replica.name, processes.free_port()
    lay_out(folder / "models", replica.model)
    link_backend(folder / "backends/python")
    command = [
        str(SERVER / "bin/tritonserver"),
        f"--model-repository={folder / 'models'}",
        f"--backend-directory={folder / 'backends'}",
        f"--http-address={HOST}",
        f"--http-port={port}",
        "--allow-grpc=false",
        "--allow-metrics=false",
        "--trace-config=mode=opentelemetry",
        "--trace-config=level=TIMESTAMPS",
        f"--trace-config=opentelemetry,url={otlp}/v1/traces",
        f"--trace-config=opentelemetry,resource=k8s.pod.name={replica.name}",
    ]
    env = {
        "REPLICA": replica.name,
        "LD_LIBRARY_PATH": f"{sysconfig.get_config_var('LIBDIR')}:{PACKAGES / 'nvidia_pytriton.libs'}",
    }
    processes.start(replica.name, command, env, ready="Started HTTPService")
    return f"http://{HOST}:{port}"
