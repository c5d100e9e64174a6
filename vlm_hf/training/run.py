"""A run from claiming its folder to its report."""

import logging
import os
import time
import uuid
from contextlib import ExitStack
from pathlib import Path
from types import TracebackType

from transformers import ProcessorMixin

from vlm_hf.config import Config
from vlm_hf.data.carried_on import details_hash, examples_hash
from vlm_hf.data.loading import resolved
from vlm_hf.data.prepared import Prepared
from vlm_hf.data.trained_on import TRAINED_ON, write_trained_on
from vlm_hf.errors import UserError
from vlm_hf.export.push_dataset import claim_repo
from vlm_hf.export.push_model import push_model
from vlm_hf.files import REPORT_PAGE, RESULTS, TRAINER_STATE, locked, make_weights_readable, read_json
from vlm_hf.inference.ranks import StepFailure
from vlm_hf.media.images import ImageFault
from vlm_hf.modeling.loading import BASE, require_pinned_base
from vlm_hf.modeling.run_file import RunFile
from vlm_hf.reports.summary import summary
from vlm_hf.settings import Settings
from vlm_hf.training.arguments import Arguments
from vlm_hf.training.baseline import KeepBaseline
from vlm_hf.training.callbacks import AfterFirstStep, SaveOnInterrupt
from vlm_hf.training.checkpoints import OwnCheckpoints
from vlm_hf.training.longest import log_longest_example
from vlm_hf.training.ranks import Ranks
from vlm_hf.training.results import Results, saved_settings, training_figures, write_config, write_results
from vlm_hf.training.run_folder import REMEDY, RunFolder
from vlm_hf.training.run_state import RunState, binding_settings, has_only_local_data, new_state
from vlm_hf.training.starting_model import build_base, needs_own_base, pretrained_name
from vlm_hf.training.trainer import Vis2SeqTrainer
from vlm_hf.training.tuning import RestoreMasterWeights, SpareFrozenTowers, require_honoured_rates

log = logging.getLogger(__name__)


class _AlreadyFinished(Exception):
    """Skips the rest of a run's `with` block."""


class Run:
    """A context manager that holds `output_dir` for one run, which it starts, resumes, or leaves alone if finished.

    In its block, call `start` and then `train`. For a finished run, `start` leaves the block, and the script carries on
    after it. Either way, `results` then has the content of all_results.json.
    """

    def __init__(self, config: Config, args: Arguments) -> None:
        self.config = config
        self.args = args
        self.path = Path(os.path.realpath(args.output_dir))
        self.folder = RunFolder(self.path)
        step_size = args.per_device_train_batch_size * args.gradient_accumulation_steps * args.world_size
        self.state = new_state(config, step_size)
        self.earlier: RunState | None = None  # the state that an earlier part of this same run left
        self.checkpoint: str | None = None
        self.starting_model = ""
        self.results: Results = {}
        self.ranks = Ranks(args)
        self.repo = (args.hub_model_id or self.path.name) if args.push_to_hub and self.ranks.is_first else None
        args.push_to_hub = False  # Trainer would push every file in the folder, with the local paths in them
        self._held = ExitStack()

    def __enter__(self) -> "Run":
        with ExitStack() as held:
            held.callback(self.ranks.close)
            if self.config.model and Path(self.config.model).resolve().is_relative_to(self.path):
                raise UserError(f"The model lies in output_dir, {self.path}. Give this run a folder of its own.")
            earlier = self._take_folder(held) if self.ranks.is_first else None
            self.earlier = self.ranks.from_first(earlier)
            if self.repo:
                claim_repo(self.repo, "model", public=self.args.hub_private_repo is False)
            self._held = held.pop_all()
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> bool:
        self._held.close()
        return isinstance(error, _AlreadyFinished)

    def _take_folder(self, held: ExitStack) -> RunState | None:
        try:
            held.enter_context(locked(self.path, wait=False))
        except BlockingIOError:
            raise UserError(f"Another run is at work in {self.path}. Choose another output_dir.") from None
        self.folder.list_unlisted_run()
        self.folder.put_back()  # if the run that was to replace this one was killed before its first step
        earlier = self.folder.earlier_run(self.state, self.config.overwrite)
        if not (earlier and earlier.finished):
            self.folder.require_room()
        return earlier

    def start(self, processor: ProcessorMixin, data: Prepared) -> str:
        """Claim the folder, and return the name of the model that training starts from."""
        if self.earlier and self.earlier.finished:
            self._leave_alone(self.earlier, data)
            raise _AlreadyFinished
        if "train" not in data.splits:
            raise UserError("The data has no training examples, only validation ones.")
        self.config = resolved(self.config, data.manifest)
        self.state = self._state_with(data)
        if self.earlier and not self.earlier.has_examples_of(self.state):
            if not self.earlier.may_go_on_as(self.state, has_only_local_data(self.config)):
                raise UserError(f"{self.path} holds an unfinished run on other data. {REMEDY}")
            log.warning(self.earlier.note_of_change(self.state))
        self.checkpoint = self.args.resume_from_checkpoint or self._latest_checkpoint()
        resumed = RunFolder(Path(self.checkpoint).parent).state() if self.checkpoint else None
        if resumed:  # it may be another folder's run, named by resume_from_checkpoint
            self.state.format_version = resumed.format_version
        self.args.resumes_format_1 = self.state.format_version == 1
        require_honoured_rates(self.config, self.args)
        if self.ranks.is_first:
            if not self.config.reward_funcs:  # whose batches hold samples, and not the data's answers
                log_longest_example(data, processor, self.args.per_device_train_batch_size)
            self._claim(data)
        self.starting_model = self._provide_model(processor)
        if self.checkpoint:
            require_pinned_base(self.checkpoint, self.starting_model)
            log.info(f"Resuming from {self.checkpoint}")
        if self.ranks.is_first:  # only now, so that a refused attempt changes nothing about the run
            self.folder.record(self.state)
        return self.starting_model

    def _leave_alone(self, earlier: RunState, data: Prepared) -> None:
        # Readers have changed since format 1, so untouched files may give other examples than they did.
        is_untouched = earlier.format_version == 1 and earlier.files == self.state.files
        if not (is_untouched or earlier.has_examples_of(self._state_with(data))):
            raise UserError(f"{self.path} holds a finished run with other settings (data). {REMEDY}")
        if self.state.metrics not in (earlier.metrics, None):
            raise UserError(f"{self.path} holds a finished run with other metrics. Score it with eval. {REMEDY}")
        log.info(f"{self.path} holds this run, already finished, and is left alone. {REMEDY}")
        has_results = self.ranks.is_first and (self.path / RESULTS).is_file()
        self.results = self.ranks.from_first(read_json(self.path / RESULTS) if has_results else {})
        self._push()

    def _state_with(self, data: Prepared) -> RunState:
        """Complete the run's state with its data."""
        manifest = data.manifest
        facts = {
            "id": self.earlier.id if self.earlier else self.ranks.from_first(uuid.uuid4().hex),
            "files": self.state.files,
            "examples": examples_hash(manifest),
            "details": details_hash(data),
            "metrics": self.state.metrics,
            "example_counts": manifest.examples,
            "encoding": manifest.encoding,
            "preparation": data.report.get("preparation"),
            "resolved": binding_settings(self._settings()),
            "listed": True,
            "stopped_by": None,
        }
        return (self.earlier or self.state).model_copy(update=facts)

    def _latest_checkpoint(self) -> str | None:
        if not self.earlier:
            return None
        latest = self.ranks.from_first(str(self.folder.checkpoints()[-1]) if self.ranks.is_first else "")
        if not all(self.ranks.gather(Path(latest, TRAINER_STATE).is_file())):
            raise UserError(f"The nodes see different checkpoints in {self.path}. To resume, they must share it.")
        return latest

    def _claim(self, data: Prepared) -> None:
        if self.earlier:
            self.folder.remove_broken_checkpoints()
            has_record = (self.path / TRAINED_ON).exists()
            if not has_record or self.state.examples != self.earlier.examples:
                with self.folder.own.adding() as draft:
                    write_trained_on(draft, data, str(self.path) if has_record else self.config.model)
            return
        self.folder.set_aside()
        self._held.callback(self.folder.put_back)
        manifest = data.manifest
        with self.folder.own.adding() as draft:
            system = manifest.system.strip()
            template = manifest.caption_template
            RunFile.of_training(manifest.prompt, template, manifest.prompts, system, manifest.has_objects).write(draft)
            write_trained_on(draft, data, self.config.model)
            write_config(self.folder, draft, self._settings())
        self.folder.record(self.state)

    def _provide_model(self, processor: ProcessorMixin) -> str:
        if not needs_own_base(self.config):
            return self.ranks.from_first(pretrained_name(str(self.config.model), self.checkpoint))
        for has_turn in (self.ranks.is_first, self.ranks.leads_other_node):
            if has_turn:
                build_base(self.path, self.state.id, self.config, processor, self.args)
            self.ranks.wait()
        return str(self.path / BASE)

    def train(self, trainer: Vis2SeqTrainer) -> Results:
        """Train, save the model, evaluate it, and write the report. Returns the results."""
        checkpoints = OwnCheckpoints(self.folder, self.ranks, self.args)
        for callback in self.config.callbacks:  # first, so that a checkpoint which one asks for is listed
            trainer.add_callback(callback)
        trainer.add_callback(checkpoints)
        trainer.add_callback(RestoreMasterWeights(self.starting_model))
        trainer.add_callback(SpareFrozenTowers(trainer.data_collator.family))
        if self.ranks.is_first:
            trainer.add_callback(AfterFirstStep(self.folder.discard_earlier))
            trainer.add_callback(KeepBaseline(trainer, self.folder.own))
        try:
            with SaveOnInterrupt().listening(self.args):  # a signal after the last step waits for the model's save
                results = self._take_steps(trainer)
                if trainer.eval_items:  # so that the same command can complete an interrupted evaluation
                    checkpoints.save_temporary(trainer)
                self._save_model(trainer, results)
            if trainer.eval_items:
                results |= trainer.evaluate()
        except (StepFailure, ImageFault) as fault:
            self._save_after(fault, trainer, checkpoints)
            raise
        finally:
            checkpoints.settle(trainer.state)
        self._finish(trainer, results, checkpoints)
        return results

    def _take_steps(self, trainer: Vis2SeqTrainer) -> Results:
        """Run Trainer's loop, and return the figures of the training."""
        first_step = read_json(Path(self.checkpoint, TRAINER_STATE))["global_step"] if self.checkpoint else 0
        started = time.perf_counter()
        loss = trainer.train(self.checkpoint).training_loss
        seconds = time.perf_counter() - started - trainer.evaluation_seconds
        if self.state.trained and trainer.state.global_step == first_step and (self.path / RESULTS).is_file():
            return read_json(self.path / RESULTS)
        return training_figures(trainer, first_step, loss, seconds)

    def _save_after(self, fault: UserError, trainer: Vis2SeqTrainer, checkpoints: OwnCheckpoints) -> None:
        """Keep the steps so far, and note the fault, so that the run can go on once the data is mended."""
        if isinstance(fault, StepFailure) or self.args.world_size == 1:  # else the other ranks know nothing of it
            checkpoints.save_now(trainer)
        if self.ranks.is_first and self.folder.checkpoints():
            self.folder.record(self.state.model_copy(update={"stopped_by": str(fault)}))
            log.warning(
                f"The run is saved in {self.folder.checkpoints()[-1]}. "
                "Mend what failed, and run the same command, without --overwrite."
            )
        if isinstance(fault, StepFailure):
            self.ranks.wait()

    def _save_model(self, trainer: Vis2SeqTrainer, results: Results) -> None:
        """Save the model and the results so far. From here on the model is safe, whatever becomes of its evaluation."""
        with ExitStack() as stack:
            draft = stack.enter_context(self.folder.own.adding()) if self.ranks.is_first else None
            # A folder that `save_model` is given would get a checkpoint's layout, so it finds the draft in `args`.
            stack.callback(setattr, self.args, "output_dir", self.args.output_dir)
            self.args.output_dir = self.ranks.from_first(str(draft))
            trainer.save_model()
            self.ranks.wait()
            if draft:
                make_weights_readable(draft)
        self.state = self.state.model_copy(update={"trained": True})
        if self.ranks.is_first:
            self.folder.discard_earlier()
            write_results(self.folder, trainer, results, self._settings())
            self.folder.record(self.state)
        self.ranks.wait()

    def _finish(self, trainer: Vis2SeqTrainer, results: Results, checkpoints: OwnCheckpoints) -> None:
        self.results = results
        self.ranks.wait()
        if self.ranks.is_first:
            write_results(self.folder, trainer, results, self._settings())
            self.folder.record(self.state.model_copy(update={"finished": True}))
            checkpoints.clean_up(trainer.state)
        for has_turn in (self.ranks.is_first, self.ranks.leads_other_node):
            if has_turn:
                self._remove_scratch()
            self.ranks.wait()
        log.info(f"\n{summary(results)}\n\nThe model is in {self.args.output_dir}; see {REPORT_PAGE} there.")
        self._push()

    def _remove_scratch(self) -> None:
        self.folder.remove_features()
        if "lora" not in self.config.tuned:  # only an adapter needs the model that it started from
            with locked(self.path / BASE):
                self.folder.own.remove(BASE)

    def _settings(self) -> Settings:
        return saved_settings(self.config, self.args)

    def _push(self) -> None:
        if self.repo:
            url = push_model(self.path, self.repo, self.args.hub_private_repo is False, self.args.hub_revision)
            log.info(f"Pushed to {url}")
