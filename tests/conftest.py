import gc
import os
import shutil
import weakref
from pathlib import Path

import pytest
import torch
from lightning.pytorch.utilities import rank_zero_only
from tensorboard.summary.writer import event_file_writer

from fusevqa.commands.main import main
from fusevqa.models import hub
from fusevqa.models.fusion.backbones import load_backbone
from tests import samples, tiny_baseline
from tests.cli_flags import find_rejected_flags


def pytest_collection_finish():
    """Exclude imported objects from the garbage collection that each model load triggers."""
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")


def pytest_unconfigure():
    gc.unfreeze()  # Triton reports objects that are not collected at exit as leaks.


@pytest.fixture(scope="session", autouse=True)
def _isolate_session_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FUSEVQA_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session", autouse=True)
def _use_fixed_width_event_file_ids():
    """TensorBoard reads event files in name order, and a name has a timestamp, a PID and a counter.

    Tests resume within one second and one process, where counter 10 would sort before 9.
    """
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(event_file_writer, "_global_uid", event_file_writer.AtomicCounter(10**6))
        yield


@pytest.fixture(scope="session", autouse=True)
def _shrink_logged_images():
    """TensorBoard checksums each image in pure Python, on both write and read."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("fusevqa.training.validation.SAMPLE_IMAGE_SIZE", samples.SAMPLE_CARD_SIZE)
        yield


@pytest.fixture(autouse=True)
def _reset_global_rank(monkeypatch):
    """Lightning retains the rank that an earlier test simulated, and only rank 0 logs."""
    monkeypatch.setattr(rank_zero_only, "rank", 0)


@pytest.fixture(autouse=True)
def cache_directory(tmp_path_factory, monkeypatch):
    """An empty FUSEVQA_CACHE directory for each test."""
    cache_directory = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("FUSEVQA_CACHE", str(cache_directory))
    return cache_directory


@pytest.fixture
def disable_prefix_cache(monkeypatch):
    """Make every run execute the VLM's vision tower, so that two runs can be compared."""
    monkeypatch.setattr("fusevqa.models.vlm.shared_prefix.MAX_CACHED_PREFIX_BYTES", 0)


@pytest.fixture
def trust_file_timestamps(monkeypatch):
    """Trust a file's `stat` result immediately, instead of some seconds after its last write."""
    monkeypatch.setattr("fusevqa.data.cache.MIN_FILE_AGE_SECONDS", -1)


@pytest.fixture(scope="session")
def color_dataset_root(tmp_path_factory):
    """A small read-only dataset of solid-color images, in VQAv2's file layout."""
    return samples.write_color_dataset(tmp_path_factory.mktemp("colours"))


@pytest.fixture
def writable_dataset_root(color_dataset_root, tmp_path):
    """A copy of the color dataset that the test may modify."""
    return shutil.copytree(color_dataset_root, tmp_path / "vqa")


@pytest.fixture(scope="session")
def trained_run_directory(color_dataset_root, tmp_path_factory):
    """The run directory of a tiny model trained to convergence on the color dataset."""
    run_directory = tmp_path_factory.mktemp("runs") / "mine"
    main(samples.make_train_command(color_dataset_root, run_directory, *samples.CONVERGENCE_FLAGS))
    return run_directory


@pytest.fixture
def run_failing_command():
    """Run a command that must exit with a one-line error, and return that line.

    Also asserts that the command accepts every flag that the error recommends.
    """

    def run_command(*args):
        with pytest.raises(SystemExit) as exit_info:
            main([str(arg) for arg in args])
        message = exit_info.value.code
        assert message.startswith("error: ")
        assert "\n" not in message
        assert find_rejected_flags(message, args) == []
        return message

    return run_command


@pytest.fixture(scope="session")
def real_data_root():
    default_directory = samples.REPO_ROOT.parent / "shared" / "data"
    directory = Path(os.environ.get("FUSEVQA_TEST_DATA", default_directory))
    if not (directory / "vqa-scoring").is_dir():
        pytest.skip("needs real VQAv2 samples: set FUSEVQA_TEST_DATA")
    return directory


@pytest.fixture(scope="session")
def baseline_config_path(tmp_path_factory):
    """The read-only YAML config of a tiny caption-then-answer system."""
    return tiny_baseline.save_baseline(tmp_path_factory.mktemp("baseline"))


@pytest.fixture
def model_loads(monkeypatch):
    """Records each model load as `(directory name, whether an earlier model was still alive)`."""
    loads, model_references = [], []
    original_load_weights = hub.load_weights

    def is_any_model_alive():
        return any(reference() is not None for reference in model_references)

    def record_load_weights(auto_class, name, **kwargs):
        loads.append((Path(name).name, is_any_model_alive()))
        model = original_load_weights(auto_class, name, **kwargs)
        model_references.append(weakref.ref(model))
        return model

    def record_load_backbone(role, name):
        loads.append((f"{Path(name).name} {role}", is_any_model_alive()))
        return load_backbone(role, name)

    monkeypatch.setattr(hub, "load_weights", record_load_weights)
    monkeypatch.setattr(
        "fusevqa.models.caption_then_answer.examples.load_backbone", record_load_backbone
    )
    return loads


@pytest.fixture
def batch(color_dataset_root):
    """The first validation batch of up to 12 questions, some of which share an image."""
    split = samples.read_dataset_split(color_dataset_root).with_images()
    return samples.make_split_batches(split, 12)[0]
