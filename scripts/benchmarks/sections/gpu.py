"""The gpu section: training steps per second of the default model, with each loader."""

import json
import sys

from benchmarks.peers.agreement import check
from benchmarks.plan import Figures, Plan
from benchmarks.process import Failure, measure

LIMIT, OURS, PEER = "one batch that stays on the device", "barstore.loader", "per-sample DataLoader"
_TIMEOUT_SECONDS = 900


def gpu(plan: Plan) -> Figures | None:
    import torch

    from benchmarks.peers.feed_methods import write_plain

    if plan.device != "cpu" and not torch.cuda.is_available():
        print("  Skipped: torch finds no CUDA device. --device cpu tries the code without one.")
        return None
    store, plain, out = plan.store(plan.full), plan.scratch / "plain", plan.scratch / "steps.json"
    write_plain(store, plain)
    words = [store, plain, out, plan.device, plan.batch_size, 3 * plan.seconds, plan.rounds]
    measure([sys.executable, "-m", "benchmarks.sections.stepper", *words], _TIMEOUT_SECONDS)
    figures = json.loads(out.read_text())
    for name in figures["rows"]:
        try:
            check(out.with_name(f"{name}.f32"), store, complete=False)
        except Failure as problem:
            figures["rows"][name] = {"problem": str(problem)}
    return figures | {"batch_size": plan.batch_size, "rounds": plan.rounds}
