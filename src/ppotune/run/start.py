"""Builds all that the loop needs from a run's components, and runs it."""

from contextlib import ExitStack

from ppotune import interrupts
from ppotune.distributed.runtime import Runtime
from ppotune.errors import InputError
from ppotune.run import inputs
from ppotune.run.checkpoints import Checkpoints, Progress
from ppotune.run.components import RunComponents
from ppotune.run.history import History
from ppotune.run.listeners import Trackers
from ppotune.run.logger import RunLogger
from ppotune.run.loop import TrainLoop
from ppotune.run.output_dir import OutputDir
from ppotune.run.report.live import LiveReport
from ppotune.run.report.opening import opening_lines
from ppotune.run.report.terminal import Terminal
from ppotune.run.serving import served_policy
from ppotune.run.worker import RolloutWorker, prompt_encoder
from ppotune.tracking.reporter import Reporter
from ppotune.training.engine import Engine


class Run:
    """An interface that trains one model more than once passes the `engine` of its first run."""

    def __init__(
        self,
        parts: RunComponents,
        runtime: Runtime,
        output: OutputDir,
        engine: Engine | None = None,
    ) -> None:
        self.parts, self.output, settings = parts, output, parts.settings
        # These read the weights, so they come before the engine, which may shard them.
        self.progress = Progress(
            parts.prompts.checksum(), inputs.identity(parts), parts.counts_updates
        )
        self._protected = inputs.protected_paths(parts, output.model_folders())
        self.encoder = prompt_encoder(parts)
        self.engine = engine or parts.build_engine(runtime)
        self.engine.scheduler = parts.scheduler
        self._reporter = Reporter(settings, self.engine, parts.tokenizer)
        self.logger = RunLogger(output, settings, runtime.comm)
        self.checkpoints = Checkpoints(parts, output, self.engine, self._reporter, self.logger)

    def train(self) -> History:
        parts, output, engine, logger = self.parts, self.output, self.engine, self.logger
        settings, comm, checkpoints = parts.settings, engine.comm, self.checkpoints
        terminal = Terminal(logger, opening_lines(parts, engine))
        listeners = [Trackers(self._reporter), terminal, LiveReport(logger), *parts.listeners]

        with self._reporter.ending(), ExitStack() as contexts:

            def claim_output_dir() -> None:
                contexts.enter_context(output.locked())
                output.check(
                    settings, self._protected, saves_configs=not parts.policy.is_peft_model
                )

            comm.on_main("the folder", claim_output_dir)
            self.progress = progress = checkpoints.restore(self.progress)
            if progress.global_step > settings.length:
                raise InputError(
                    f"The checkpoint is at {progress.global_step}, past this run's length of "
                    f"{settings.length}. Give a greater length."
                )
            server = contexts.enter_context(served_policy(settings, engine, output.path))
            worker = RolloutWorker(parts, self.encoder, engine.sampler, server)
            comm.on_each_rank("a dry run", worker.dry_run)
            worker.note_format()

            contexts.enter_context(interrupts.caught())
            for listener in listeners:
                contexts.enter_context(listener.during_run(progress.global_step))
            contexts.callback(self.encoder.warn_of_truncation)
            with (
                checkpoints.saving_on_failure(progress),
                comm.sharing_failures(may_block_others=False),
            ):
                if progress.global_step:
                    logger.begin(progress.log_sizes)
                TrainLoop(parts, engine, worker, logger, checkpoints, listeners, progress).run()
        return logger.history
