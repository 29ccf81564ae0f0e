"""The data loaders. A training batch depends only on the seed, the epoch and its index."""

import math
from collections.abc import Iterable, Iterator
from functools import partial
from typing import TYPE_CHECKING, NamedTuple, cast

import numpy as np
from lightning.pytorch import LightningDataModule
from torch.utils.data import DataLoader

from fusevqa.data.batches import Batch, BatchPlan
from fusevqa.data.loader import make_loader
from fusevqa.data.records import IndexArray, Split
from fusevqa.devices import distributed
from fusevqa.devices.hardware import Hardware
from fusevqa.models.execution.cached_inputs import Collator, build_collator, list_cacheable_roles
from fusevqa.models.fusion.model import FusionModel
from fusevqa.models.fusion.preprocessing import Inputs
from fusevqa.models.fusion_system import compute_gpu_batch_size
from fusevqa.training.config import TrainOptions

if TYPE_CHECKING:
    from fusevqa.training.modules import FusionModule

_PADDING_ROWS = np.array([0])
_MAX_VAL_BATCH_FACTOR = 4


class BatchSpec(NamedTuple):
    """What a loader worker needs to build a batch."""

    rows: IndexArray
    seed: tuple[int, int, int]
    """`(run seed, epoch, batch index)`, for sampling the answers."""
    is_padding: bool = False
    """True for a zero-weight batch, which equalizes the batch count across DDP ranks."""


class PreparedBatch(NamedTuple):
    inputs: Inputs
    rows: IndexArray
    """The row indices of the questions in their split. Empty for a padding batch."""


class ImageBatchSampler:
    """Yields this rank's share of the batches in `plan`. Lightning calls `set_epoch`."""

    def __init__(self, plan: BatchPlan, seed: int, world_size: int = 1) -> None:
        self.plan = plan
        self.seed = seed
        self.world_size = world_size
        self.epoch = 0
        self.start_index = 0

    def set_epoch(self, epoch: int, start_index: int | None = None) -> None:
        """Batches before `start_index` are skipped without being loaded."""
        if start_index is not None or epoch != self.epoch:
            self.epoch, self.start_index = epoch, start_index or 0

    def __len__(self) -> int:
        return math.ceil(len(self.plan) / self.world_size)

    def __iter__(self) -> Iterator[BatchSpec]:
        batches = self.plan.get_epoch_batches(self.epoch)
        indices = distributed.get_rank_shard(range(len(self) * self.world_size))
        for index in indices[self.start_index :]:
            is_padding = index >= len(batches)
            rows = _PADDING_ROWS if is_padding else batches[index]
            yield BatchSpec(rows, (self.seed, self.epoch, index), is_padding)


def build_train_sampler(train_split: Split, options: TrainOptions) -> ImageBatchSampler:
    """With `overfit_batches` or `fast_dev_run`, every epoch has the same batches."""
    trainer = options.trainer
    shuffle_seed = None if trainer.overfit_batches or trainer.fast_dev_run else options.seed
    plan = BatchPlan(train_split.questions_per_image, int(options.data.batch_size), shuffle_seed)
    return ImageBatchSampler(plan, options.seed, trainer.world_size)


class VqaDataModule(LightningDataModule):
    collate: Collator
    """Set by `fill_caches`."""

    def __init__(
        self,
        model: FusionModel,
        train_split: Split,
        val_split: Split,
        train_sampler: ImageBatchSampler,
        options: TrainOptions,
        hardware: Hardware,
    ) -> None:
        super().__init__()
        self.model = model
        self.train_split = train_split
        self.val_split = val_split
        self.train_sampler = train_sampler
        self.hardware = hardware
        self.val_batch_size = batch_size = int(options.data.batch_size)
        if hardware.device.type == "cuda":  # Validation stores no activations for gradients.
            questions_per_image = val_split.questions_per_image.mean()
            limit = compute_gpu_batch_size(model.options, hardware, questions_per_image)
            self.val_batch_size = min(max(batch_size, limit), _MAX_VAL_BATCH_FACTOR * batch_size)

    def fill_caches(self) -> None:
        """Compute the features of the frozen encoders. The ranks share the work."""
        roles = list_cacheable_roles(self.model)
        if hasattr(self, "collate") and list(self.collate.caches) == roles:
            return
        splits = self.train_split, self.val_split
        batches = [Batch.from_rows(split, np.arange(len(split))) for split in splits]
        self.collate = build_collator(self.model, batches, self.hardware, distributed=True)

    def train_dataloader(self) -> DataLoader[PreparedBatch]:
        prepare = partial(_prepare_batch, self.train_split, self.collate)
        return make_loader(self.train_sampler, prepare, self.hardware, persistent_workers=True)

    def val_dataloader(self) -> DataLoader[PreparedBatch]:
        plan = BatchPlan(self.val_split.questions_per_image, self.val_batch_size)
        # A list has no `set_epoch`, so val/loss always uses the same sampled answers.
        specs = list(ImageBatchSampler(plan, 0, self.train_sampler.world_size))
        prepare = partial(_prepare_batch, self.val_split, self.collate)
        return make_loader(specs, prepare, self.hardware)

    def iterate_first_epoch(self) -> Iterable[Inputs]:
        """Yield every training batch of epoch 0, not only this rank's share."""
        specs = (
            BatchSpec(rows, (self.train_sampler.seed, 0, index))
            for index, rows in enumerate(self.train_sampler.plan.get_epoch_batches(0))
        )
        prepare = partial(_prepare_batch, self.train_split, self.collate)
        return (batch.inputs for batch in make_loader(specs, prepare, self.hardware))

    def on_after_batch_transfer(self, batch: PreparedBatch, dataloader_idx: int) -> PreparedBatch:
        assert self.trainer
        cast("FusionModule", self.trainer.lightning_module).questions_in_batch = len(batch.rows)
        return batch


def sample_answers(split: Split, spec: BatchSpec) -> list[str]:
    """Sample one reference per question, so that over many epochs each counts by its frequency."""
    references = split.questions[spec.rows]["references"]
    indices = np.random.default_rng(spec.seed).integers([len(answers) for answers in references])
    return [answers[index] for answers, index in zip(references, indices, strict=True)]


def _prepare_batch(split: Split, collate: Collator, spec: BatchSpec) -> PreparedBatch:
    inputs = collate(Batch.from_rows(split, spec.rows), sample_answers(split, spec))
    return PreparedBatch(inputs, spec.rows[:0] if spec.is_padding else spec.rows)
