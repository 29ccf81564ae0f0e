"""Customized models, modules and callbacks, which tests select by class_path."""

import copy
import random

import numpy as np
import torch
import transformers
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import BaseFinetuning
from peft import LoraConfig, get_peft_model
from torch import nn

from fusevqa import FusionModel, FusionModule, Padded, Prefix
from fusevqa.models.fusion.fusions.standard import PooledFusion


class AddedLinear(FusionModel):
    def __init__(self, options, backbones, is_used=True):
        super().__init__(options, backbones)
        self.extra, self.is_used = nn.Linear(32, 32), is_used

    def fuse(self, photos, questions, photo_of_question):
        if self.is_used:
            questions = questions._replace(vectors=self.extra(questions.vectors))
        return super().fuse(photos, questions, photo_of_question)


class Mixing(nn.Module):
    """A custom layer. A convolution could mix the sequences that share a packed row."""

    def __init__(self, inner):
        super().__init__()
        self.inner, self.convolution = inner, nn.Conv1d(32, 32, 1)

    def forward(self, hidden):
        return self.inner(hidden) + self.convolution(hidden.mT).mT


class AdapterInBlock(FusionModel):
    def __init__(self, options, backbones):
        super().__init__(options, backbones)
        block = self.decoder.transformer.h[0]
        block.mlp = Mixing(block.mlp)


class PeftWrapped(FusionModel):
    def __init__(self, options, backbones):
        super().__init__(options, backbones)
        config = LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True)
        self.decoder = get_peft_model(self.decoder, config)


class OtherText(FusionModel):
    def __init__(self, options, backbones):
        super().__init__(options, backbones)
        config = transformers.ElectraConfig(
            vocab_size=258,
            embedding_size=8,
            hidden_size=32,
            num_hidden_layers=1,
            intermediate_size=8,
        )
        self.text = transformers.ElectraModel(config)


class Rearranged(FusionModel):
    """None of these modifications is idempotent."""

    def __init__(self, options, backbones):
        super().__init__(options, backbones)
        self.vision.layers = self.vision.layers[::-1]
        del self.text.encoder.layer[0]
        self.decoder.resize_token_embeddings(
            self.decoder.config.vocab_size + 6, mean_resizing=False
        )
        self.decoder.lm_head.weight = nn.Parameter(self.decoder.lm_head.weight.detach() * 2)
        self.vision.layernorm.weight.data.mul_(3)
        self.same_fusion = self.fusion
        self.register_buffer("count", torch.zeros((), dtype=torch.int64))


class Noisy(FusionModel):
    def fuse(self, photos, questions, photo_of_question):
        noise = (random.random() + np.random.rand()) * self.training
        return super().fuse(
            photos._replace(vectors=photos.vectors + noise), questions, photo_of_question
        )


class WithExtraState(FusionModel):
    def get_extra_state(self):
        return {"answers": ["yes"]}


class Shaped(PooledFusion):
    def __init__(self, options, widths, change):
        super().__init__(options, widths)
        self.change = change

    def forward(self, photos, questions, photo_of_question):
        prefix = super().forward(photos, questions, photo_of_question)
        return {
            "more tokens": lambda: torch.cat([prefix, 2 * prefix, prefix[:, :1]], dim=1),
            "ragged": lambda: Padded(prefix, 1 + np.arange(len(prefix)) % 2),
            "shared": lambda: Prefix(Padded.from_dense(prefix), photos.tokens[:, :5]),
            "flat": lambda: prefix.flatten(0, 1),
            "per image": lambda: prefix[: len(photos.vectors)],
            "narrow": lambda: prefix[..., :8],
            "empty": lambda: prefix[:, :0],
            "too long": lambda: prefix.repeat(1, 510, 1),
            "pair": lambda: (prefix, None),
        }[self.change]()


class ConstantLoss(FusionModule):
    def training_step(self, batch, batch_idx):
        self.log("train/bonus", 100.0)
        self.log("train/questions", float(len(batch.rows)), on_step=False, on_epoch=True)
        return super().training_step(batch, batch_idx) + 100


class WithOwnLayer(FusionModule):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.temperature = nn.Parameter(torch.ones(()))

    def training_step(self, batch, batch_idx):
        return self(batch.inputs).loss * self.temperature.square()


class FusionOnly(FusionModule):
    def configure_optimizers(self):
        return torch.optim.SGD(self.model.fusion.parameters(), 0.1)


class KeepsAnArray(Callback):
    def state_dict(self):
        return {"array": np.zeros(3)}


class Averaging(Callback):
    """Copies the model while its fast paths are enabled, as weight averaging does."""

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        model_copy = copy.deepcopy(module.model).eval()
        nn.init.zeros_(model_copy.decoder.transformer.ln_f.weight)
        assert model_copy(batch.inputs).logits.std(dim=0).max() < 1e-5


class OtherTextFirst(FusionModel):
    def __init__(self, options, backbones):
        config = transformers.ElectraConfig(
            vocab_size=258,
            embedding_size=8,
            hidden_size=64,
            num_hidden_layers=1,
            intermediate_size=8,
        )
        text = backbones["text"]._replace(model=transformers.ElectraModel(config))
        super().__init__(options, {**backbones, "text": text})
        self.fusion.photo_norm = nn.Identity()


class Initialising(FusionModule):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        nn.init.constant_(self.model.fusion.fused.to_prefix.weight, 0.01)

    def validation_step(self, batch, batch_idx):
        self.log("val/loss", self(batch.inputs).loss)
        return super().validation_step(batch, batch_idx)


class Wrapping(FusionModule):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.model.fusion.fused.fc = nn.Sequential(self.model.fusion.fused.fc, nn.Tanh())


class Unfreezing(Callback):
    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        module.model.vision.requires_grad_(batch_idx > 0)


class Finetuning(BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.model.vision)

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.model.vision, optimizer)
