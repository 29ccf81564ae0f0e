"""Short runs of customized models, for the tests in this directory."""

from lightning.pytorch import Callback

from tests.training.helpers import train_in_process

SHORT_RUN_FLAGS = ("--trainer.max_steps=4", "--save_every_steps=2")


def make_class_flag(class_name, section="model"):
    return f"--{section}.class_path=tests.changing.changed.{class_name}"


def compute_logits(model, batch):
    return model.eval()(model.preprocessor.collate(batch, batch.question_types)).logits


class ModelRecorder(Callback):
    """Keeps the trained model, and a copy of its weights from before the first step."""

    def on_train_start(self, trainer, module):
        self.model = module.model
        self.initial_state = {
            name: tensor.clone() for name, tensor in module.model.state_dict().items()
        }


def train_short_run(data_root, run_dir, *flags, callbacks=()):
    recorder = ModelRecorder()
    train_in_process(data_root, run_dir, *SHORT_RUN_FLAGS, *flags, callbacks=[recorder, *callbacks])
    return recorder
