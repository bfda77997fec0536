"""Fine-tunes distilgpt2 through Transformers' Trainer, and prints the median time of a step.

The script does not mention Lockstep, and downloads the model. Run it both ways:

    lockstep run -n 2 --no-swap benchmarks/trainer.py
    lockstep run -n 2 benchmarks/trainer.py
"""

import itertools
import statistics
import tempfile
import time
from pydoc_data.topics import topics

from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

NAME = "distilbert/distilgpt2"
TOKENS = 64
STEPS = 20


class Stopwatch(TrainerCallback):
    def __init__(self) -> None:
        self.ends: list[float] = []

    def on_step_end(self, *_args: object, **_kwargs: object) -> None:
        self.ends.append(time.perf_counter())


def main() -> None:
    codes = AutoTokenizer.from_pretrained(NAME)("\n".join(topics.values())[:40_000])["input_ids"]
    rows = [codes[start : start + TOKENS] for start in range(0, len(codes) - TOKENS, TOKENS)]
    stopwatch = Stopwatch()
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            use_cpu=True,
            max_steps=STEPS,
            per_device_train_batch_size=1,
            ddp_find_unused_parameters=False,
            save_strategy="no",
            report_to=[],
        )
        dataset = [{"input_ids": row, "labels": row} for row in rows]
        model = AutoModelForCausalLM.from_pretrained(NAME)
        result = Trainer(model, arguments, train_dataset=dataset, callbacks=[stopwatch]).train()
    if arguments.process_index == 0:
        step = statistics.median(end - start for start, end in itertools.pairwise(stopwatch.ends))
        print(f"{1e3 * step:.0f} ms a step, mean loss {result.training_loss:.6f}")


if __name__ == "__main__":
    main()
