import os
import re
import subprocess
import sys
import warnings
from functools import partial

import pytest
import torch
from lightning.fabric import Fabric
from lightning.pytorch import Trainer

from fusevqa.commands.main import main
from fusevqa.devices.hardware import Hardware, configure_backends, select_hardware
from fusevqa.devices.launcher import configure_launch
from fusevqa.devices.options import DeviceOptions
from fusevqa.devices.process import scoped_process_settings
from fusevqa.errors import InputError
from tests.interruptions import build_srun_environment
from tests.samples import REPO_ROOT, make_train_command, run_eval_command

CUDA_13 = "sm_75 sm_80 sm_86 sm_90 sm_100 sm_120 compute_120"
CUDA_12_6 = "sm_50 sm_60 sm_70 sm_75 sm_80 sm_86 sm_90"
OLD_DRIVER_MESSAGE = (
    "The NVIDIA driver on your system is too old (found version 12040). Please update it."
)
NVML_ONLY = {"PYTORCH_NVML_BASED_CUDA_CHECK": "1"}  # Importing Lightning sets it.
EIGHT_TASKS = {"SLURM_NTASKS": "8", "SLURM_NTASKS_PER_NODE": "8", "SLURM_STEP_ID": "0"}


@pytest.fixture
def mock_machine(monkeypatch):
    """Mock the GPUs, the CPU cores, the PyTorch build and the launcher's environment."""

    def configure_machine(variables=(), gpus=((8, 0),), build=CUDA_13, old_driver=False, cores=12):
        def is_available():
            if old_driver and "PYTORCH_NVML_BASED_CUDA_CHECK" not in os.environ:
                warnings.warn(f"CUDA initialization: {OLD_DRIVER_MESSAGE}", stacklevel=1)
                return False
            return bool(gpus)

        def initialize_cuda():
            if old_driver:
                raise RuntimeError(OLD_DRIVER_MESSAGE)

        mocked_prefixes = ("SLURM_", "NCCL_", "CUDA_", "PYTORCH_NVML_", "OMP_")
        environment = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(mocked_prefixes)
        }
        monkeypatch.setattr(os, "environ", environment | dict(variables))
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(cores)), raising=False)
        monkeypatch.setattr(torch, "set_num_threads", thread_counts.append)
        monkeypatch.setattr(torch.version, "cuda", "13.0")
        for name, replacement in {
            "is_available": is_available,
            "device_count": lambda: len(gpus),
            "get_arch_list": build.split,
            "get_device_capability": lambda index: initialize_cuda() or gpus[index or 0],
            "get_device_name": lambda _: "Tesla",
            "get_rng_state_all": initialize_cuda,
            "is_bf16_supported": lambda **_: initialize_cuda() or True,
        }.items():
            monkeypatch.setattr(torch.cuda, name, replacement)

    thread_counts = configure_machine.thread_counts = []
    return configure_machine


RECENT_XEON = {"cpu_name": "Intel Xeon", "avx512_bf16": True, "avx512_fp16": True}


@pytest.mark.parametrize(
    ("features", "precision"),
    [
        ({}, "32-true"),
        ({"avx512_bf16": True}, "bf16-mixed"),
        (RECENT_XEON | {"amx_bf16": True}, "bf16-mixed"),
        (RECENT_XEON, "32-true"),
        (RECENT_XEON | {"cpu_name": "AMD EPYC"}, "bf16-mixed"),
    ],
)
def test_cpu_uses_bf16_only_if_fast(monkeypatch, features, precision):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: features)
    assert select_hardware(DeviceOptions(accelerator="cpu")).precision == precision


@pytest.mark.parametrize(("native", "precision"), [(True, "bf16-mixed"), (False, "16-mixed")])
def test_gpu_without_native_bf16_uses_fp16(mock_machine, monkeypatch, native, precision):
    mock_machine()
    monkeypatch.setattr(
        torch.cuda, "is_bf16_supported", lambda including_emulation: native or including_emulation
    )
    hardware = select_hardware(DeviceOptions())
    assert (hardware.device.type, hardware.precision) == ("cuda", precision)


def test_gpu_accelerator_without_gpu_is_rejected(mock_machine):
    mock_machine(gpus=[])
    with pytest.raises(InputError, match="no CUDA GPU"):
        select_hardware(DeviceOptions(accelerator="gpu"))


@pytest.mark.parametrize("accelerator", ["auto", "gpu"])
@pytest.mark.parametrize(
    ("variables", "gpus"),
    [({}, [(8, 0)]), (NVML_ONLY, [(8, 0)]), ({"CUDA_VISIBLE_DEVICES": "MIG-1"}, [])],
)
def test_outdated_driver_is_rejected(mock_machine, recwarn, accelerator, variables, gpus):
    mock_machine(variables, gpus, old_driver=True)
    with pytest.raises(InputError, match=r"CUDA 13.*too old.*Update.*accelerator to cpu"):
        select_hardware(DeviceOptions(accelerator=accelerator))
    assert not recwarn


@pytest.mark.parametrize(
    ("gpus", "build", "expected_message"),
    [
        ([(7, 0)], CUDA_13, r"7\.0.*capability 7\.5 or later.*accelerator to cpu"),
        ([(6, 0)], CUDA_13, r"6\.0.*7\.5 or later"),
        ([(8, 0), (7, 0)], CUDA_13, r"7\.0.*7\.5 or later"),
        ([(12, 0)], CUDA_12_6, r"12\.0.*Upgrade PyTorch"),
    ],
)
def test_unsupported_gpu_architecture_is_rejected(mock_machine, gpus, build, expected_message):
    mock_machine(gpus=gpus, build=build)
    with pytest.raises(InputError, match=expected_message):
        select_hardware(DeviceOptions(devices=len(gpus)))


@pytest.mark.parametrize(
    ("gpus", "build"),
    [
        ([(7, 5)], CUDA_13),
        ([(8, 9)], CUDA_13),
        ([(13, 0)], CUDA_13),
        ([(8, 0), (7, 0)], CUDA_13),  # The second GPU is unused.
        ([(6, 1)], CUDA_12_6),
        ([(9, 0)], "sm_90a"),
        ([(9, 0)], "gfx90a gfx942"),
    ],
)
def test_supported_gpu_architecture_is_used(mock_machine, gpus, build):
    mock_machine(gpus=gpus, build=build)
    assert select_hardware(DeviceOptions()).device.type == "cuda"


@pytest.mark.parametrize(
    ("accelerator", "machine_kwargs"),
    [
        ("cpu", {"old_driver": True}),
        ("cpu", {"gpus": [(7, 0)]}),
        ("auto", {"gpus": []}),
        ("auto", {"gpus": [], "old_driver": True, "variables": {"CUDA_VISIBLE_DEVICES": ""}}),
    ],
)
def test_cpu_is_selected_without_warnings(mock_machine, recwarn, accelerator, machine_kwargs):
    mock_machine(**machine_kwargs)
    assert select_hardware(DeviceOptions(accelerator=accelerator)).device.type == "cpu"
    assert not recwarn


def test_cpu_training_and_evaluation_ignore_outdated_driver(
    mock_machine, color_dataset_root, tmp_path, recwarn
):
    mock_machine(NVML_ONLY, old_driver=True)
    main(make_train_command(color_dataset_root, tmp_path / "run", "--trainer.max_steps=1"))
    assert (
        run_eval_command(color_dataset_root, tmp_path, tmp_path / "run")["systems"][0]["questions"]
        == 30
    )
    assert not [warning for warning in recwarn if re.search("GPU|CUDA", str(warning))]


@pytest.mark.parametrize(
    ("variables", "cores", "expected_workers"),
    [
        (EIGHT_TASKS, 12, 11),
        (EIGHT_TASKS | {"SLURM_CPUS_ON_NODE": "96", "SLURM_CPUS_PER_TASK": "12"}, 12, 11),
        (EIGHT_TASKS | {"SLURM_CPUS_ON_NODE": "96"}, 96, 11),
        (EIGHT_TASKS | {"SLURM_CPUS_ON_NODE": "128", "SLURM_CPUS_PER_TASK": "12"}, 96, 11),
        (EIGHT_TASKS | {"SLURM_CPU_BIND_TYPE": "none"}, 96, 11),
        (EIGHT_TASKS | {"TORCHELASTIC_RUN_ID": "x"}, 96, 11),
        (EIGHT_TASKS | {"SLURM_JOB_NAME": "bash"}, 96, 11),
        ({"SLURM_NTASKS": "1"}, 96, 11),
        ({}, 96, 11),
        ({}, 4, 0),
    ],
)
def test_cores_are_divided_only_if_shared(mock_machine, variables, cores, expected_workers):
    mock_machine(variables, [(8, 0)] * 8, cores=cores)
    assert select_hardware(DeviceOptions(devices=8)).num_workers == expected_workers


@pytest.mark.parametrize("accelerator", ["cpu", "gpu"])
@pytest.mark.parametrize("cores", [12, 96])
def test_slurm_task_gets_one_thread_per_core(mock_machine, accelerator, cores):
    mock_machine(EIGHT_TASKS | {"SLURM_CPUS_ON_NODE": "96"}, [(8, 0)] * 8, cores=cores)
    options = DeviceOptions(accelerator=accelerator, devices=8)
    configure_launch(options, select_hardware(options))
    assert (mock_machine.thread_counts, os.environ["OMP_NUM_THREADS"]) == ([12], "12")


@pytest.mark.parametrize("runner_class", [Trainer, Fabric])
@pytest.mark.parametrize("nodes", [1, 2])
@pytest.mark.parametrize(
    ("gpu_count", "index", "expected_p2p_disable"), [(1, 0, "1"), (4, 3, None)]
)
def test_last_slurm_task_uses_correct_gpu(
    mock_machine, runner_class, nodes, gpu_count, index, expected_p2p_disable
):
    tasks = 4 * nodes
    variables = build_srun_environment(tasks - 1, tasks, nodes) | {"SLURM_NTASKS_PER_NODE": "4"}
    mock_machine(variables, [(8, 0)] * gpu_count)
    options = DeviceOptions(devices=4, num_nodes=nodes)
    launch_kwargs = configure_launch(options, select_hardware(options))
    strategy = runner_class(**launch_kwargs, strategy="ddp").strategy
    assert strategy.root_device == torch.device("cuda", index)
    assert (strategy.global_rank, strategy.world_size) == (tasks - 1, tasks)
    assert os.environ.get("NCCL_P2P_DISABLE") == expected_p2p_disable


@pytest.mark.parametrize(
    "variables",
    [
        {"SLURM_TRES_PER_TASK": "cpu=12,gres/gpu=1", "SLURM_GPUS_ON_NODE": "1"},
        {"CUDA_VISIBLE_DEVICES": "5", "SLURM_GPUS_ON_NODE": "8"},
    ],
)
def test_exclusive_gpu_is_detected_from_slurm_variables(mock_machine, variables):
    mock_machine(EIGHT_TASKS | variables)
    assert select_hardware(DeviceOptions(devices=8)).device.type == "cuda"


@pytest.mark.parametrize(
    ("variables", "gpu_count"),
    [
        ({}, 1),
        ({"SLURM_NTASKS": "1", "SLURM_GPUS_PER_TASK": "1"}, 1),
        (EIGHT_TASKS, 1),
        (EIGHT_TASKS | {"CUDA_VISIBLE_DEVICES": "0", "SLURM_GPUS_ON_NODE": "1"}, 1),
        (EIGHT_TASKS | {"SLURM_GPUS_PER_TASK": "1", "TORCHELASTIC_RUN_ID": "x"}, 1),
        (EIGHT_TASKS | {"SLURM_GPUS_PER_TASK": "2"}, 2),
    ],
)
def test_insufficient_gpu_count_is_rejected(mock_machine, variables, gpu_count):
    mock_machine(variables, [(8, 0)] * gpu_count)
    with pytest.raises(InputError, match=f"sees {gpu_count} GPUs"):
        select_hardware(DeviceOptions(devices=8))


def test_total_memory_does_not_require_sysconf(monkeypatch):
    monkeypatch.delattr(os, "sysconf")  # Windows has no sysconf.
    assert Hardware(torch.device("cpu"), "32-true", 0).total_memory_bytes > 2**28


@pytest.mark.parametrize("user_precision", ["ieee", "tf32"])
def test_tf32_convolutions_are_disabled_and_restored(request, user_precision):
    convolution = torch.backends.cudnn.conv
    request.addfinalizer(
        partial(setattr, convolution, "fp32_precision", convolution.fp32_precision)
    )
    convolution.fp32_precision = user_precision
    with scoped_process_settings():
        configure_backends(Hardware(torch.device("cuda"), "32-true", 0))
        assert convolution.fp32_precision == "ieee"
        assert not torch.backends.cudnn.allow_tf32  # Other libraries still read it.
    assert convolution.fp32_precision == user_precision


VARYING_SHAPES_PROGRAM = """
import torch
from benchmarks.measurement import get_peak_rss_gib
from fusevqa.devices.hardware import Hardware, configure_backends
from fusevqa.devices.process import configure_cli_process

configure_cli_process()
configure_backends(Hardware(torch.device("cpu"), "bf16-mixed", 0))
weight = torch.ones(256, 256, dtype=torch.bfloat16)
for row_count in range(700, 100, -1):
    torch.ones(row_count, 256, dtype=torch.bfloat16) @ weight
    if row_count in (600, 101):
        print(1024 * get_peak_rss_gib())
"""


@pytest.mark.skipif(
    not torch.cpu.get_capabilities().get("avx512_bf16"), reason="needs a CPU with bf16"
)
def test_varying_shapes_do_not_grow_memory():
    environment = {key: value for key, value in os.environ.items() if "CACHE_CAPACITY" not in key}
    command = [sys.executable, "-c", VARYING_SHAPES_PROGRAM]
    stdout = subprocess.check_output(command, env=environment, cwd=REPO_ROOT)
    early_mib, late_mib = map(float, stdout.split())
    assert late_mib - early_mib < 10
