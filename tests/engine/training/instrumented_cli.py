"""A script that runs the `engine` CLI with training instrumented.

It saves the resume state after every step, and kills itself before the step given as its first argument.
Each rank writes its sampled frame indices and the digest of its latest weights to rank-<rank>.json.
"""

import hashlib
import json
import os
import signal
import sys
from pathlib import Path

from engine.cli import main
from engine.training import loop
from engine.training.samples import SampleBuilder
from engine.training.trainer import Trainer


def patch_training(kill_step):
    train_step, build_sample, frame_indices = Trainer.train_step, SampleBuilder.__call__, []

    def run_instrumented_step(trainer, batch):
        if trainer.step == kill_step:
            os.kill(os.getpid(), signal.SIGKILL)
        losses = train_step(trainer, batch)
        weights = b"".join(tensor.detach().cpu().numpy().tobytes() for tensor in trainer.network.parameters())
        record = [frame_indices, hashlib.sha256(weights).hexdigest()]
        Path(f"rank-{os.environ.get('RANK', 0)}.json").write_text(json.dumps(record))
        return losses

    def record_sample(builder, frame_index, draw_key):
        frame_indices.append(frame_index)
        return build_sample(builder, frame_index, draw_key)

    loop._SAVE_INTERVAL_S = 0
    Trainer.train_step, SampleBuilder.__call__ = run_instrumented_step, record_sample


if __name__ == "__main__":
    patch_training(int(sys.argv.pop(1)))
    main()
