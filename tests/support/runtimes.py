"""Exported ONNX files in other runtimes."""

import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parents[2]
WEB_SCRIPT = """
import { readFileSync } from "node:fs";
import * as ort from "onnxruntime-web";
ort.env.wasm.numThreads = 1;
const { paths, pixels, shape } = JSON.parse(readFileSync(0, "utf8")), results = [];
for (const path of paths) {
  const session = await ort.InferenceSession.create(readFileSync(path));
  const outputs = await session.run({ pixels: new ort.Tensor("uint8", pixels, shape) });
  results.push([...outputs.probabilities.data]);
}
console.log(JSON.stringify(results));
"""


def run_in_onnxruntime(paths, pixels):
    import onnxruntime

    return [onnxruntime.InferenceSession(path).run(None, {"pixels": pixels})[0] for path in paths]


def run_in_openvino(paths, pixels):
    import openvino

    core, options = openvino.Core(), {"INFERENCE_PRECISION_HINT": "f32"}
    return [core.compile_model(path, "CPU", options)({"pixels": pixels})[0] for path in paths]


def run_in_onnxruntime_web(paths, pixels):
    if not (shutil.which("node") and (ROOT / "node_modules/onnxruntime-web").is_dir()):
        pytest.skip("needs Node.js and `npm ci`")
    inputs = {"paths": list(map(str, paths)), "pixels": pixels.ravel().tolist()}
    printed = subprocess.check_output(
        ["node", "--liftoff-only", "--input-type=module", "--eval", WEB_SCRIPT],
        input=json.dumps(inputs | {"shape": pixels.shape}),
        text=True,
        cwd=ROOT,
    )
    return [np.reshape(values, (len(pixels), -1)) for values in json.loads(printed)]


RUNTIMES = [run_in_onnxruntime, run_in_openvino, run_in_onnxruntime_web]
