"""What watches a run: a progress bar, a check for divergence, and a checkpoint on Ctrl-C."""

import logging
import math
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from tqdm import tqdm
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from vlm_hf.errors import UserError

log = logging.getLogger(__name__)


class Progress(TrainerCallback):
    """One bar with the latest loss, in place of a printed dictionary for each log."""

    def __init__(self) -> None:
        self.bar: tqdm | None = None

    def on_step_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if self.bar is None:
            hidden = not state.is_world_process_zero or args.disable_tqdm
            self.bar = tqdm(
                desc="Training", total=state.max_steps, initial=state.global_step, unit="step", delay=0, disable=hidden
            )

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if self.bar is not None:
            self.bar.update()

    def on_log(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **event: Any) -> None:
        if self.bar is not None and "loss" in event["logs"]:
            self.bar.set_postfix_str(f"loss {event['logs']['loss']:.3f}", refresh=False)
            if args.disable_tqdm:
                log.info(f"step {state.global_step} of {state.max_steps}: loss {event['logs']['loss']:.3f}")

    def close(self) -> None:
        if self.bar is not None:
            self.bar.close()


class AfterFirstStep(TrainerCallback):
    def __init__(self, action: Callable[[], None]) -> None:
        self.pending = [action]

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        while self.pending:
            self.pending.pop()()


class StopIfDiverged(TrainerCallback):
    """In fp16 an overflow is survived, since its step is skipped, unless it keeps coming."""

    failures = 0

    def on_log(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **event: Any) -> None:
        loss = event["logs"].get("loss", None if args.fp16 else event["logs"].get("train_loss"))
        if loss is not None:
            self.failures = 0 if math.isfinite(loss) else self.failures + 1
        if self.failures >= (3 if args.fp16 else 1):
            hint = ", or train in fp32 with --fp16 false" if args.fp16 else ""
            raise UserError(f"The loss was {loss} by step {state.global_step}. Lower learning_rate{hint}.")


class SaveOnInterrupt(TrainerCallback):
    """Ctrl-C ends the step, saves a checkpoint and stops. A second Ctrl-C stops at once."""

    interrupted = False

    @contextmanager
    def listening(self, args: TrainingArguments) -> Iterator[None]:
        # A launcher kills its ranks too soon for them to save.
        if args.world_size > 1 or args.deepspeed or threading.current_thread() is not threading.main_thread():
            yield
            return

        def interrupt(*_: Any) -> None:
            self.interrupted = True
            signal.signal(signal.SIGINT, previous)
            log.info("\nStopping after this step, with a checkpoint. Press Ctrl-C again to stop at once.")

        previous = signal.signal(signal.SIGINT, interrupt)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, previous)

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        control.should_save |= self.interrupted

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if self.interrupted and state.global_step < state.max_steps:
            raise KeyboardInterrupt
