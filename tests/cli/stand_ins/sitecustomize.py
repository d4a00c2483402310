"""Stands for calibration, with no model run: it rounds plainly, and tells what it was asked."""

import json
import os
import sys
import time
import types


def calibrate(path, work, plan, *, progress, **options):
    import nibblas

    print("asked", json.dumps(options | {"resumed": (work / "step").exists()}, default=str))
    (work / "step").touch()
    progress(1, 2)
    print(flush=True)
    time.sleep(float(os.environ.get("CALIBRATION_SECONDS", 0)))
    floats, layers = nibblas.open_checkpoint(path), plan(None).layers
    if options["mixed"]:
        importance = {
            each.name: [1 + 1e6 * ("o_" in each.name)] * each.shape[-1] for each in layers
        }
        layers = plan(importance).layers
    return {
        name: nibblas.quantize(floats[name].dequantize(), format, scale_dtype=scale_dtype)
        for name, format, *_, scale_dtype in layers
        if "down" not in name
    }


sys.modules["nibblas.calibration"] = types.SimpleNamespace(calibrate=calibrate)
