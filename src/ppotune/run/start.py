"""Builds all that the loop needs from a run's components, and runs it."""

from contextlib import ExitStack

from ppotune import interrupts
from ppotune.distributed.runtime import Runtime
from ppotune.errors import InputError
from ppotune.launch import build_engine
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


def run_training(parts: RunComponents, runtime: Runtime, output: OutputDir) -> History:
    settings, comm = parts.settings, runtime.comm
    # These read the weights, so they come before the engine, which may shard them.
    fresh = Progress(parts.prompts.checksum(), inputs.identity(parts), parts.counts_updates)
    protected = inputs.protected_paths(parts, output.model_folders())
    encoder = prompt_encoder(parts)
    engine = build_engine(
        settings,
        runtime,
        parts.policy,
        ref_model=parts.ref_model,
        value_model=parts.value_model,
        optimizer=parts.optimizer,
        scheduler=parts.scheduler,
    )
    reporter, logger = (
        Reporter(settings, engine, parts.tokenizer),
        RunLogger(output, settings, comm),
    )
    checkpoints = Checkpoints(parts, output, engine, reporter, logger)
    terminal = Terminal(logger, opening_lines(parts, engine))
    listeners = [Trackers(reporter), terminal, LiveReport(logger), *parts.listeners]

    with reporter.ending(), ExitStack() as contexts:

        def claim_output_dir() -> None:
            contexts.enter_context(output.locked())
            output.check(settings, protected, saves_configs=not parts.policy.is_peft_model)

        comm.on_main("the folder", claim_output_dir)
        progress = checkpoints.restore(fresh)
        if progress.global_step > settings.length:
            raise InputError(
                f"The checkpoint is at {progress.global_step}, past this run's length of "
                f"{settings.length}. Give a greater length."
            )
        server = contexts.enter_context(served_policy(settings, engine, output.path))
        worker = RolloutWorker(parts, encoder, engine.sampler, server)
        comm.on_each_rank("a dry run", worker.dry_run)
        worker.note_format()

        contexts.enter_context(interrupts.caught())
        for listener in listeners:
            contexts.enter_context(listener.during_run(progress.global_step))
        contexts.callback(encoder.warn_of_truncation)
        with checkpoints.saving_on_failure(progress), comm.sharing_failures(may_block_others=False):
            if progress.global_step:
                logger.begin(progress.log_sizes)
            TrainLoop(parts, engine, worker, logger, checkpoints, listeners, progress).run()
    return logger.history
