"""The models. PaddleOCR is what a KYC service runs; ResNet-18 stands in for liveness and for face match."""

import io
from typing import Any, Protocol

import timm
import torch
from PIL import Image
from rapidocr import RapidOCR

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def gpu_uuid() -> str | None:
    return str(torch.cuda.get_device_properties(0).uuid) if DEVICE == "cuda" else None


class Model(Protocol):
    def prepare(self, png: bytes) -> Any: ...
    def infer(self, prepared: Any) -> Any: ...
    def answer(self, output: Any) -> list[Any]: ...


class Ocr:
    """Reads the lines of text on a document."""

    def __init__(self) -> None:
        settings = {"EngineConfig.onnxruntime.intra_op_num_threads": 1, "Det.limit_side_len": 320}
        self.engine = RapidOCR(params={**settings, "Global.log_level": "error"})

    def prepare(self, png: bytes) -> Any:
        return Image.open(io.BytesIO(png)).convert("RGB")

    def infer(self, prepared: Any) -> Any:
        return self.engine(prepared)

    def answer(self, output: Any) -> list[Any]:
        return list(output.txts or [])


class Embedding:
    """Turns a picture into a vector, once for each of several frames."""

    def __init__(self, frames: int) -> None:
        torch.set_num_threads(1)
        self.frames = frames
        self.network = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0).eval().to(DEVICE)
        self.transform = timm.data.create_transform(**timm.data.resolve_model_data_config(self.network))

    def prepare(self, png: bytes) -> Any:
        return torch.stack([self.transform(Image.open(io.BytesIO(png)).convert("RGB"))] * self.frames)

    def infer(self, prepared: Any) -> Any:
        # The copy back waits for the GPU, so the span around this call holds all of its work.
        with torch.inference_mode():
            return self.network(prepared.to(DEVICE)).cpu()

    def answer(self, output: Any) -> list[Any]:
        return list(output.mean(dim=0)[:8].tolist())


def load(name: str) -> Model:
    return Ocr() if name == "paddleocr" else Embedding(frames=3 if name == "liveness" else 1)
