"""The Lightning modules of the two training stages: the answer classifier and the decoder."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.seed import isolate_rng
from lightning.pytorch.utilities.types import STEP_OUTPUT, OptimizerLRScheduler
from torch import Tensor, nn
from torch.optim.lr_scheduler import LambdaLR

from fusevqa.data.records import Split
from fusevqa.devices import distributed
from fusevqa.evaluation.metric import VQAAccuracy
from fusevqa.evaluation.system import Answer
from fusevqa.models.fusion.config import OptimizerOptions
from fusevqa.models.fusion.fusions.ensemble import ClassifierEnsemble
from fusevqa.models.fusion.model import FusionModel, Output
from fusevqa.models.fusion.preprocessing import Inputs
from fusevqa.training.config import TrainOptions
from fusevqa.training.data_module import PreparedBatch
from fusevqa.training.optim import (
    OptimizationConfig,
    build_optimizer,
    build_scheduler,
    compute_lr_factor,
    group_by_model_part,
    group_by_weight_decay,
)

_VAL_LOSS = "val/loss"
_VAL_LOSS_QUESTIONS = 1000


class _ClippingModule(LightningModule):
    def configure_gradient_clipping(
        self,
        optimizer: torch.optim.Optimizer,
        gradient_clip_val: float | None = None,
        gradient_clip_algorithm: str | None = None,
    ) -> None:
        """Lightning refuses to clip for a fused optimizer, even in bf16 without loss scaling."""
        if gradient_clip_val:
            nn.utils.clip_grad_norm_(self.parameters(), gradient_clip_val)


class FusionModule(_ClippingModule):
    """Trains the model on the decoder's loss, and validates its answers."""

    def __init__(self, model: FusionModel, config: OptimizationConfig, val_split: Split) -> None:
        super().__init__()
        self.model = model
        self.optimization_config = config
        self.val_split = val_split
        self.accuracy = VQAAccuracy.from_split(val_split)
        self.answers_by_row: dict[int, Answer] = {}
        """This rank's raw answers in the current validation, for calibration."""
        self.questions_in_batch = 0
        """Set by the data module for each batch."""
        self._val_loss_sum, self._val_loss_question_count = 0.0, 0
        self._has_custom_val_loss = False

    def forward(self, inputs: Inputs) -> Output:
        output: Output = self.model(inputs)
        return output

    def training_step(self, batch: PreparedBatch, batch_idx: int) -> STEP_OUTPUT:
        """Return the mean loss over the batch's questions. It is logged as train/loss."""
        return self(batch.inputs).loss  # type: ignore[no-any-return]

    def validation_step(self, batch: PreparedBatch, batch_idx: int) -> STEP_OUTPUT:
        raw_answers: Sequence[str] = []
        if len(batch.rows):
            raw_answers = self.predict_answers(batch)
            self._accumulate_val_loss(batch, batch_idx)
        records = self.val_split.questions[batch.rows]
        postprocess = self.val_split.benchmark.postprocess_answer
        answers = list(map(postprocess, raw_answers, records["references"]))
        self.accuracy.update(
            answers, records["references"], records["answer_type"], records["question_type"]
        )
        return {"answers": answers}

    def predict_answers(self, batch: PreparedBatch) -> Sequence[str]:
        """Answer the batch, and add the answers that have a confidence to `answers_by_row`."""
        answers = self.model.answer(batch.inputs)
        for row, answer in zip(batch.rows.tolist(), answers, strict=True):
            # A custom `answer` method or diverged weights give no confidence.
            if isinstance(answer, Answer) and answer.confidence is not None:
                self.answers_by_row[row] = answer
        return answers

    def _accumulate_val_loss(self, batch: PreparedBatch, batch_idx: int) -> None:
        """The loss needs a second forward pass, so a large split uses evenly spaced batches."""
        batch_stride = math.ceil(len(self.val_split) / _VAL_LOSS_QUESTIONS)
        if batch_idx % batch_stride or self._has_custom_val_loss:
            return
        # A custom model may draw random numbers even in eval mode.
        with isolate_rng(include_cuda=self.device.type == "cuda"):
            self._val_loss_sum += float(self.model(batch.inputs).loss) * len(batch.rows)
        self._val_loss_question_count += len(batch.rows)

    def on_validation_epoch_end(self) -> None:
        totals = self._val_loss_sum, self._val_loss_question_count, self._has_custom_val_loss
        loss_sum, question_count, has_custom_loss = np.sum(
            distributed.all_gather(totals), axis=0
        ).tolist()
        if question_count and not has_custom_loss:
            # All ranks have the same value, which "max" leaves unchanged.
            super().log(_VAL_LOSS, loss_sum / question_count, reduce_fx="max", sync_dist=True)
        self._val_loss_sum, self._val_loss_question_count = 0.0, 0

    def configure_optimizers(self) -> OptimizerLRScheduler:
        optimizer = self.build_default_optimizer()
        scheduler = build_scheduler(optimizer, self.optimization_config)
        return {"optimizer": optimizer, "lr_scheduler": scheduler}

    def build_default_optimizer(self) -> torch.optim.Optimizer:
        config = self.optimization_config
        groups = group_by_model_part(self, self.model.options, config.optimizer.weight_decay)
        return build_optimizer(groups, config.optimizer, config.precision)

    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        """Weight the loss by the batch's size, so that all questions count equally."""
        weight = self.questions_in_batch / self.optimization_config.batch_size
        super().backward(loss * weight, *args, **kwargs)

    def log(self, name: str, *args: Any, batch_size: int | None = None, **kwargs: Any) -> None:
        """Weight epoch means by the question count. Lightning would infer the image count."""
        self._has_custom_val_loss |= name == _VAL_LOSS
        batch_size = self.questions_in_batch if batch_size is None else batch_size
        super().log(name, *args, batch_size=batch_size, **kwargs)  # type: ignore[misc]


class ClassifierModule(_ClippingModule):
    """Trains the members of an ensemble as answer classifiers, without running the decoder.

    The members train one after another, each for `steps_per_member` steps with its own warmup and
    decay. They can share an optimizer, because AdamW skips parameters that have no gradient. The
    rest of the model is not a submodule, so DDP and the checkpoint cover only the members.
    """

    def __init__(
        self, ensemble: ClassifierEnsemble, options: TrainOptions, steps_per_member: int
    ) -> None:
        super().__init__()
        self.ensemble = ensemble
        self.members = nn.ModuleList(ensemble.members)
        self.options = options
        self.steps_per_member = steps_per_member

    def training_step(self, batch: PreparedBatch, batch_idx: int) -> Tensor:
        member = self.members[self.global_step // self.steps_per_member]
        loss = self.ensemble.compute_loss(member, batch.inputs)
        return loss if len(batch.rows) else 0 * loss  # A padding batch has zero weight.

    def configure_optimizers(self) -> OptimizerLRScheduler:
        """Of `--optimizer`, only `weight_decay` applies to this stage."""
        lr, weight_decay = self.options.scorer.lr, self.options.optimizer.weight_decay
        groups = group_by_weight_decay("classifier", self.parameters(), lr, weight_decay)
        defaults, length = OptimizerOptions(), self.steps_per_member
        optimizer = build_optimizer(groups, defaults, str(self.options.trainer.precision))
        warmup = round(defaults.warmup * length)
        scheduler = LambdaLR(
            optimizer, lambda step: compute_lr_factor(step % length, warmup, length)
        )
        return {
            "optimizer": optimizer,
            "lr_scheduler": {"scheduler": scheduler, "interval": "step"},
        }
