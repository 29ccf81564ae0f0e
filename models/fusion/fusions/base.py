"""`Fusion`, through which a fusion declares what it needs, and the layers that fusions share."""

from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from fusevqa.models.execution.cpu_kernels import Dropout
from fusevqa.models.fusion.config import FusionOptions
from fusevqa.models.fusion.encoders import get_embedding_size

if TYPE_CHECKING:
    from fusevqa.models.fusion.fusions.initialization import TrainingData
    from fusevqa.models.fusion.model import FusionModel

_VARIANCE_EPSILON = 0.01


class Widths(NamedTuple):
    """The feature sizes of a fusion's inputs and output."""

    photo_vector: int
    image_token: int
    question_vector: int
    text_token: int
    decoder: int

    @classmethod
    def from_configs(cls, vision: Any, text: Any, decoder: Any) -> "Widths":
        return cls(
            get_embedding_size(vision),
            vision.hidden_size,
            get_embedding_size(text),
            text.hidden_size,
            decoder.hidden_size,
        )


class Fusion(nn.Module):
    """Maps `(photos, questions, photo_of_question)` to [questions, tokens, decoder width].

    `forward` may also return a `Padded` or a `Prefix`. The rest of the code base reads the members
    below, and never tests a fusion's type. A custom fusion may be any `nn.Module`, which is
    treated as having the defaults.
    """

    uses_image_tokens: ClassVar[bool] = True
    """If False, `photos.tokens` may be empty, and is then neither computed nor cached."""
    uses_image_vector: ClassVar[bool] = True
    """If False, the vision encoder's pooling head is frozen, since it would get no gradient."""
    prefix_includes_tokens: ClassVar[bool] = False
    """Whether each image token and question token occupies a decoder position."""
    requires_text_tower: ClassVar[bool] = False
    """Whether `forward` takes the output of `FusionModel.ground` as `photos`."""
    has_scorer: ClassVar[bool] = False
    """Whether it is a `ScoringFusion`, which has an answer classifier."""

    def __init__(self, options: FusionOptions, widths: Widths) -> None:
        super().__init__()

    def __init_subclass__(cls) -> None:
        # A new `forward` may read the image tokens, even if that of the base class does not.
        if "forward" in vars(cls) and "uses_image_tokens" not in vars(cls):
            cls.uses_image_tokens = True

    def initialize_from_backbones(self, model: "FusionModel") -> None:
        """Called once when `model` is created, and not when it is loaded."""

    def validate_for_training(self, model: "FusionModel") -> None:
        """Raise `InputError` if `model` cannot be trained. Called before a run writes any file."""

    def initialize_from_data(self, model: "FusionModel", data: "TrainingData") -> None:
        """Called before a run's first step, in eval mode and without gradients."""


class FcRelu(nn.Module):
    """FC+ReLU, followed by a linear projection to `token_count` decoder tokens."""

    def __init__(
        self, options: FusionOptions, input_size: int, token_count: int, decoder_width: int
    ) -> None:
        super().__init__()
        self.fc = nn.Linear(input_size, options.hidden_size)
        self.dropout = Dropout(options.dropout)
        self.to_prefix = nn.Linear(options.hidden_size, token_count * decoder_width)
        self.decoder_width = decoder_width

    def forward(self, features: Tensor) -> Tensor:
        """[..., input_size] -> [..., token_count, decoder_width]"""
        return self.project_to_prefix(self.compute_hidden(features))

    def compute_hidden(self, features: Tensor) -> Tensor:
        hidden: Tensor = self.dropout(self.fc(features).relu())
        return hidden

    def project_to_prefix(self, hidden: Tensor) -> Tensor:
        return torch.unflatten(self.to_prefix(hidden), -1, (-1, self.decoder_width)).float()


class SoftThresholds(nn.Module):
    """Expands each standardized cosine similarity to `threshold_count` soft step functions.

    As a single input among thousands, a similarity would get too little gradient to be learned.
    """

    mean: Tensor
    scale: Tensor

    def __init__(self, shape: tuple[int, ...], threshold_count: int) -> None:
        """`shape` is the shape of one question's similarities."""
        super().__init__()
        self.threshold_count = threshold_count
        self.register_buffer("mean", torch.zeros(shape))
        self.register_buffer("scale", torch.ones(shape))

    def forward(self, similarities: Tensor) -> Tensor:
        """[questions, *shape] -> [questions, similarities * threshold_count]"""
        z_scores = (similarities - self.mean) * self.scale
        thresholds = torch.linspace(-2.5, 2.5, self.threshold_count, device=similarities.device)
        return 2 * torch.tanh(2 * (z_scores[..., None] - thresholds)).flatten(1)

    def fit(self, similarities: Tensor) -> None:
        self.mean.copy_(similarities.mean(dim=0))
        self.scale.copy_(1 / similarities.std(dim=0, correction=0).clamp(min=0.01))


def fit_layer_norm(norm: nn.Module, embeddings: Tensor) -> None:
    """Set the affine parameters of `norm` so that it standardizes each feature of `embeddings`.

    Most of an encoder's embedding is constant across inputs, and would mask the part that varies.
    """
    if type(norm) is not nn.LayerNorm or norm.bias is None:
        return  # A subclass has replaced the layer.
    mean, scale = compute_mean_and_scale(functional.layer_norm(embeddings, norm.normalized_shape))
    norm.weight.copy_(scale)
    norm.bias.copy_(-mean * norm.weight)


def compute_mean_and_scale(embeddings: Tensor) -> tuple[Tensor, Tensor]:
    """Return each feature's mean and regularized inverse standard deviation."""
    variance, mean = torch.var_mean(embeddings, dim=0, correction=0)
    return mean, (variance + _VARIANCE_EPSILON).rsqrt()
