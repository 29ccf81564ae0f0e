"""Runs training in real processes, and sends them real signals at selected events."""

import functools
import io
import multiprocessing
import os
import random
import signal
import socket
import subprocess
import threading
from dataclasses import dataclass

import torch
from lightning.pytorch import Callback
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from fusevqa.commands.main import main
from fusevqa.files import compute_content_digest
from fusevqa.models.fusion.serialization import format as serialization_format
from fusevqa.training import train as train_module
from fusevqa.training import validation
from fusevqa.training.modules import ClassifierModule
from tests.samples import SAMPLE_CARD_SIZE, make_train_command

# How often each event is certain to occur in a run with `BASE_FLAGS`.
EVENT_COUNTS = {
    "mid-epoch": 16,
    "epoch end": 2,
    "validation": 6,
    "checkpoint write": 3,
    "export": 1,
}
# Dropout and shuffling are enabled. The batch count of an epoch is not a multiple of
# `accumulate_grad_batches` or of the world size.
BASE_FLAGS = (
    "--data.batch_size=8",
    "--data.num_workers=1",
    "--trainer.accumulate_grad_batches=2",
    "--trainer.max_steps=-1",
    "--trainer.max_epochs=3",
    "--trainer.log_every_n_steps=3",
    "--save_every_steps=5",
)
_LOCK_FILES = (".lock", ".lease")  # SIGKILL leaves them behind, and the next run takes them over.
_PARTIAL_WRITE_BYTES = 100_000
_TIMEOUT_SECONDS = 120

_process_context = multiprocessing.get_context("forkserver")
_process_context.set_forkserver_preload([__name__])  # The imports take longer than a run.


class SimulatedCrash(Exception):
    pass


class CrashAtStep(Callback):
    def __init__(self, step):
        self.step = step

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == self.step:
            raise SimulatedCrash


@dataclass(frozen=True)
class Interruption:
    """A signal to send to `rank`, `delay` seconds after the nth `occurrence` of `event`."""

    signal: signal.Signals
    event: str
    """A key of `EVENT_COUNTS`, or "classifier step"."""
    occurrence: int = 1
    delay: float = 0
    rank: int = 0

    @classmethod
    def sample(cls, generator: random.Random, world_size: int, event_counts):
        event = generator.choice(list(event_counts))
        is_write = event in ("checkpoint write", "export")
        return cls(
            generator.choice([signal.SIGKILL, signal.SIGTERM]),
            event,
            occurrence=generator.randint(1, event_counts[event]),
            delay=0 if is_write else generator.uniform(0, 0.02),
            rank=0 if is_write else generator.randrange(world_size),
        )


class _SignalSender(Callback):
    def __init__(self, interruption):
        self.interruption = interruption
        self.event_count = 0

    def install_patches(self):
        """Report the events that have no callback hook in the decoder stage."""
        original_save = torch.save

        def save_in_two_parts(checkpoint, file, **kwargs):
            if kwargs:  # Pickling a tensor for another rank also calls `torch.save`.
                return original_save(checkpoint, file, **kwargs)
            original_save(checkpoint, buffer := io.BytesIO())
            file.write(buffer.getvalue()[:_PARTIAL_WRITE_BYTES])
            file.flush()
            self.count_event("checkpoint write")
            return file.write(buffer.getvalue()[_PARTIAL_WRITE_BYTES:])

        def report_calls(function, event):
            @functools.wraps(function)
            def wrapper(*args, **kwargs):
                self.count_event(event)
                return function(*args, **kwargs)

            return wrapper

        torch.save = save_in_two_parts
        serialization_format.save_file = report_calls(serialization_format.save_file, "export")
        training_step = ClassifierModule.training_step
        ClassifierModule.training_step = report_calls(training_step, "classifier step")

    def count_event(self, event):
        interruption = self.interruption
        if event != interruption.event:
            return
        self.event_count += 1
        if self.event_count == interruption.occurrence:
            # From another process and to the whole group, including the loader workers, as a
            # terminal or a job scheduler does.
            command = f"kill -{interruption.signal.value} -{os.getpgrp()}"
            send = functools.partial(subprocess.run, command, shell=True, start_new_session=True)
            if interruption.delay:
                threading.Timer(interruption.delay, send).start()
            else:
                send()

    def on_train_batch_start(self, *_):
        self.count_event("mid-epoch")

    def on_train_epoch_end(self, *_):
        self.count_event("epoch end")

    def on_validation_batch_start(self, *_):
        self.count_event("validation")


def _run_rank(command, environment, interruption, setup):
    os.setsid()
    os.environ.update(environment)
    multiprocessing.set_start_method(None, force=True)
    torch.set_num_threads(1)
    validation.SAMPLE_IMAGE_SIZE = SAMPLE_CARD_SIZE
    if interruption:
        sender = _SignalSender(interruption)
        sender.install_patches()
        train_module.train = functools.partial(train_module.train, callbacks=[sender])
    if setup:
        setup()
    main(command)


def build_srun_environment(rank, tasks, nodes=1):
    """Return the variables of `srun --ntasks TASKS --nodes NODES --gpus-per-task 1`."""
    node, local_rank = divmod(rank, tasks // nodes)
    values = {"NTASKS": tasks, "NNODES": nodes, "GPUS_PER_TASK": 1}
    values |= {"PROCID": rank, "NODEID": node, "LOCALID": local_rank, "STEP_ID": 0}
    return {f"SLURM_{name}": str(value) for name, value in values.items()}


def launch_ranks(command, world_size=1, interruption=None, srun_nodes=None, setup=None):
    """Start each rank as a cluster launcher would, and return the exit codes.

    Each rank calls `setup`, which must be picklable, before it runs the command.
    """
    with socket.create_server(("127.0.0.1", 0)) as server:
        free_port = server.getsockname()[1]
    shared_environment = {
        "FUSEVQA_CACHE": os.environ["FUSEVQA_CACHE"],
        "GLOO_SOCKET_IFNAME": "lo",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port),
    }
    command = [*map(str, command), f"--trainer.devices={world_size // (srun_nodes or 1)}"]
    if srun_nodes:
        command.append(f"--trainer.num_nodes={srun_nodes}")

    def create_process(rank):
        environment = {"LOCAL_RANK": str(rank)}
        if srun_nodes:
            environment = build_srun_environment(rank, world_size, srun_nodes)
        rank_interruption = interruption if interruption and interruption.rank == rank else None
        args = command, shared_environment | environment, rank_interruption, setup
        return _process_context.Process(target=_run_rank, args=args)

    rank_processes = [create_process(rank) for rank in range(world_size)]
    for process in rank_processes:
        process.start()
    for process in rank_processes:
        process.join(timeout=_TIMEOUT_SECONDS)
    hung_processes = [process for process in rank_processes if process.is_alive()]
    for process in hung_processes:
        os.killpg(process.pid, signal.SIGKILL)
    assert not hung_processes, f"A rank did not exit after {interruption}"
    return [process.exitcode for process in rank_processes]


def train_with_interruptions(interruptions, data_root, run_dir, world_size=1, flags=()):
    """Repeat one command until it finishes. Return rank 0's exit code after each interruption."""
    command = make_train_command(data_root, run_dir, *BASE_FLAGS, *flags)
    exit_codes = [
        launch_ranks(command, world_size, interruption)[0] for interruption in interruptions
    ]
    assert launch_ranks(command, world_size) == [0] * world_size
    return exit_codes


def read_run_state(run_dir):
    """Return everything that a run has written, except its throughput."""
    checkpoint = torch.load(run_dir / "last.ckpt", "cpu", weights_only=True)
    optimizer_states = checkpoint["optimizer_states"][0]["state"].values()
    events = EventAccumulator(str(run_dir / "tensorboard")).Reload()
    tags = {tag for tag in events.Tags()["scalars"] if "per_second" not in tag}
    return {
        "weights": {
            name: tensor.numpy().tobytes() for name, tensor in checkpoint["state_dict"].items()
        },
        "optimizer": [
            tensor.numpy().tobytes() for state in optimizer_states for tensor in state.values()
        ],
        "step": checkpoint["global_step"],
        "scaler": checkpoint.get("MixedPrecision"),
        "best": [
            compute_content_digest(path) for path in sorted(run_dir.glob("best/**/*.safetensors"))
        ],
        "validations": (run_dir / "validations.json").read_text(),
        "curves": {
            tag: [(event.step, event.value) for event in events.Scalars(tag)] for tag in tags
        },
        "files": sorted(path.name for path in run_dir.iterdir() if path.name not in _LOCK_FILES),
    }


def diff_runs(first_run_dir, second_run_dir):
    """Return the keys of `read_run_state` in which the two runs differ."""
    first_state, second_state = read_run_state(first_run_dir), read_run_state(second_run_dir)
    return [key for key in first_state if first_state[key] != second_state[key]]
