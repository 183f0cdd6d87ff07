"""The other library's side of `imported.py`: its own boxes, and its model as ONNX.

This is a script for that library's own Python environment.
"""

from __future__ import annotations

import importlib
import json
import shutil
import sys
from pathlib import Path
from typing import Any

Answer = dict[str, Any]


def with_ultralytics(library: Any, job: dict[str, Any], folder: Path) -> Answer:
    weights = shutil.copyfile(job["model"], folder / "model.pt")
    library.YOLO(weights).export(format="onnx", dynamic=True)
    model, settings = library.YOLO(weights), {"conf": job["conf"], "max_det": job["max_det"]}
    results = (model.predict(path, verbose=False, **settings)[0] for path in job["images"])
    return {"names": [*model.names.values()], "boxes": [r.boxes.data.tolist() for r in results]}


def with_transformers(library: Any, job: dict[str, Any], folder: Path) -> Answer:
    import torch
    from PIL import Image

    model = library.AutoModelForObjectDetection.from_pretrained(job["model"]).eval()
    processor = library.AutoImageProcessor.from_pretrained(job["model"])
    boxes = []
    for path in job["images"]:
        image = Image.open(path).convert("RGB")
        with torch.no_grad():
            outputs = model(**processor(image, return_tensors="pt"))
        (found,) = processor.post_process_object_detection(outputs, job["conf"], [image.size[::-1]])
        clipped = found["boxes"].clamp(min=0).minimum(torch.tensor(image.size * 2))
        boxes.append(torch.column_stack([clipped, found["scores"], found["labels"]]).tolist())

    class Exported(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, pixel_values: Any) -> Any:
            outputs = self.model(pixel_values)
            return outputs.logits, outputs.pred_boxes

    torch.onnx.export(
        Exported().eval(), (torch.rand(1, 3, 256, 320),), folder / "model.onnx", dynamo=False,
        input_names=["pixel_values"], output_names=["logits", "pred_boxes"],
        dynamic_axes={"pixel_values": {2: "height", 3: "width"}},
    )  # fmt: skip
    model.config.save_pretrained(folder)
    processor.save_pretrained(folder)
    names = model.config.id2label
    return {"names": [names[index] for index in range(len(names))], "boxes": boxes}


def main(folder: Path) -> None:
    job = json.loads((folder / "job.json").read_text())
    library = importlib.import_module(job["library"])
    run = with_ultralytics if job["library"] == "ultralytics" else with_transformers
    answer = run(library, job, folder) | {"version": f"{job['library']} {library.__version__}"}
    (folder / "answer.json").write_text(json.dumps(answer))


if __name__ == "__main__":
    sys.path.pop(0)  # this folder's modules must not shadow the library's
    main(Path(sys.argv[1]))
