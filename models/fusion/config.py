"""The `model`, `optimizer` and `lr_scheduler` config sections. Importing it loads no PyTorch."""

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, ClassVar, Literal, Self

from fusevqa.configuration import Component
from fusevqa.errors import InputError, require_flag_in_range

if TYPE_CHECKING:
    from fusevqa.models.fusion.fusions.base import Fusion

ROLES = ("vision", "text", "decoder")
TEXT_TOWER = "text_tower"
"""The role of the fourth backbone, which is the text half of the `vision` dual encoder."""
ALL_ROLES = (*ROLES, TEXT_TOWER)
DEFAULT_ANSWER_TOKENS, MAX_ANSWER_TOKENS = 16, 768
MAX_BEAMS = 32
FusionKind = Literal["pooled", "attention", "tokens", "cross_attention", "grounded"]
"""The keys of `fusions.FUSIONS`."""


@dataclass(kw_only=True)
class LoraOptions:
    """Low-rank adapters, which are trained instead of the backbone's weights."""

    r: int = 0
    """Adapter rank. 0 disables LoRA."""
    alpha: int | None = None
    """The adapter output is scaled by alpha / r. null means 2 * r."""
    dropout: float = 0.0
    """Dropout probability on the adapter input."""
    target_modules: list[str] | None = None
    """Name suffixes of the linear layers to adapt. null means all except lm_head."""


@dataclass(kw_only=True)
class BackboneOptions:
    """A pretrained backbone: model.text encodes questions, and model.decoder generates answers."""

    name: str
    """A hub id or a local directory; random:tiny, random:base or random:large is untrained."""
    frozen: bool = False
    """Do not train this backbone. A frozen encoder's features are cached on disk."""
    lr: float = 3e-5
    """Peak learning rate of the backbone, or of its LoRA adapters."""
    lora: LoraOptions = field(default_factory=LoraOptions)


@dataclass(kw_only=True)
class VisionOptions(BackboneOptions):
    """The image encoder."""

    image_size: int | None = None
    """Resize images to this square size, without cropping. null uses the backbone's processor."""

    def __post_init__(self) -> None:
        require_flag_in_range("model.vision.image_size", self.image_size, 32, 1024)


@dataclass(kw_only=True)
class FusionOptions(Component):
    """The new layers between the encoders and the decoder."""

    ARCHITECTURE: ClassVar = (
        *("kind", "grid", "match", "teacher", "product", "word_embeddings", "classifier"),
        *("listed_answers", "patch_scores", "hidden_size", "prefix_tokens"),
    )
    """The fields that determine the weights' shapes, which --init_from inherits."""

    kind: FusionKind = "pooled"
    """The built-in fusion to use."""
    grid: int = 7
    """Patch embeddings are average-pooled to grid x grid image tokens."""
    match: bool = False
    """Add the cosine similarity of the image and question embeddings. Needs SigLIP or CLIP."""
    teacher: str | None = None
    """A SigLIP or CLIP model. Project both embeddings into its space, and add their similarity."""
    product: int = 0
    """Add the elementwise product of both embeddings, projected to this size. 0 disables it."""
    word_embeddings: bool = False
    """Add the mean of the text encoder's word embeddings to the question embedding."""
    classifier: bool = False
    """Add an answer classifier beside the decoder, unless the fusion has its own."""
    listed_answers: int = 1500
    """Vocabulary size of the answer classifier."""
    patch_scores: bool = False
    """Grounded only: also score answers against the patches that a learned attention selects."""
    memory: int = 0
    """Grounded only: store this many training questions for nearest-neighbor lookup."""
    hidden_size: int = 3072
    """Output size of the FC+ReLU layer."""
    prefix_tokens: int = 2
    """Number of decoder prefix tokens that the fused vector is projected to."""
    dropout: float = 0.1
    """Dropout probability after the ReLU."""
    photo_dropout: float = 0.0
    """Dropout probability on the image embedding, which augments cached features too."""
    question_dropout: float = 0.0
    """Dropout probability on the question embedding."""
    lr: float = 5e-4
    """Peak learning rate of the fusion, and of any layer added outside the backbones."""

    def __post_init__(self) -> None:
        self.require_class_path("model.fusion")
        require_flag_in_range("model.fusion.grid", self.grid, 1, 16)
        require_flag_in_range("model.fusion.product", self.product, 0)
        require_flag_in_range("model.fusion.listed_answers", self.listed_answers, 1, 20_000)
        require_flag_in_range("model.fusion.memory", self.memory, 0, 50_000)
        require_flag_in_range("model.fusion.hidden_size", self.hidden_size, 1)
        require_flag_in_range("model.fusion.prefix_tokens", self.prefix_tokens, 1, 256)
        for key in ("dropout", "photo_dropout", "question_dropout"):
            require_flag_in_range(f"model.fusion.{key}", getattr(self, key), 0, 0.99)
        grounded_keys, pooled_keys = ("patch_scores", "memory"), ("match", "product", "teacher")
        unsupported_keys = {"grounded": pooled_keys, "attention": pooled_keys + grounded_keys}
        for key in unsupported_keys.get(self.kind, grounded_keys):
            if getattr(self, key):
                raise InputError(
                    f"The {self.kind} fusion does not support --model.fusion.{key}. Remove that "
                    "option, or change --model.fusion.kind."
                )
        if self.match and self.word_embeddings:
            raise InputError(
                "--model.fusion.word_embeddings moves the question out of the embedding space that "
                "--model.fusion.match needs. Set one of them to false."
            )
        if self.match and self.teacher:
            raise InputError(
                "--model.fusion.match is for encoders with a shared embedding space, and "
                "--model.fusion.teacher is for encoders without one. Remove one of them."
            )

    @property
    def builtin_class(self) -> "type[Fusion]":
        """The built-in fusion whose declarations apply. It does not import `class_path`."""
        from fusevqa.models.fusion.fusions import get_builtin_class

        return get_builtin_class(self)

    @property
    def requires_text_tower(self) -> bool:
        return self.builtin_class.requires_text_tower

    @property
    def has_scorer(self) -> bool:
        return self.classifier or self.builtin_class.has_scorer

    def inherit_architecture(self, source: "FusionOptions") -> Self:
        """Return these options with the architecture of `source`, the fusion of --init_from.

        A different fusion class is initialized from scratch and keeps its own sizes, unless it
        requires a text tower: such a class extends the built-in one, and loads its weights.
        """
        if self.class_path != source.class_path:
            if self.requires_text_tower != source.requires_text_tower:
                raise InputError(
                    f"--init_from has a {source.kind} model, whose backbones are incompatible "
                    f"with a {self.kind} fusion. Set --model.fusion.kind {source.kind}, or remove "
                    "--init_from."
                )
            if not self.requires_text_tower:
                return self
        # Each run refills the memory, so it may add one or resize it.
        memory = (self.memory or source.memory) if source.requires_text_tower else 0
        architecture = {key: getattr(source, key) for key in self.ARCHITECTURE}
        return replace(self, **architecture, memory=memory)


@dataclass(kw_only=True)
class ModelOptions(Component):
    """ViT + BERT -> FC+ReLU -> GPT-2."""

    vision: VisionOptions = field(
        default_factory=lambda: VisionOptions(name="google/vit-base-patch16-224", lr=2e-5)
    )
    text: BackboneOptions = field(
        default_factory=lambda: BackboneOptions(name="google-bert/bert-base-uncased", lr=3e-5)
    )
    decoder: BackboneOptions = field(
        default_factory=lambda: BackboneOptions(name="openai-community/gpt2", lr=2e-4)
    )
    fusion: FusionOptions = field(default_factory=FusionOptions)
    max_answer_tokens: int | None = None
    """Maximum answer length in tokens, including EOS. null fits the longest training answer."""
    beams: int = 1
    """Beam width. 1 is greedy decoding."""
    gradient_checkpointing: bool = False
    """Recompute the backbones' activations in the backward pass, to save memory."""

    def __post_init__(self) -> None:
        require_flag_in_range(
            "model.max_answer_tokens", self.max_answer_tokens, 1, MAX_ANSWER_TOKENS
        )
        require_flag_in_range("model.beams", self.beams, 1, MAX_BEAMS)
        for section in (*ROLES, "fusion"):
            require_flag_in_range(f"model.{section}.lr", getattr(self, section).lr, 0)
        self.require_class_path("model")
        if self.fusion.memory and (self.vision.lora.r or not self.vision.frozen):
            raise InputError(
                "--model.fusion.memory stores image embeddings, which training the vision encoder "
                "would invalidate. Set --model.vision.frozen true, with no LoRA."
            )
        for role in ROLES:
            lora, flag = getattr(self, role).lora, f"model.{role}.lora"
            require_flag_in_range(f"{flag}.r", lora.r, 0, 4096)
            require_flag_in_range(f"{flag}.alpha", lora.alpha, 1)
            require_flag_in_range(f"{flag}.dropout", lora.dropout, 0, 0.99)
            if not lora.r and lora != LoraOptions():
                raise InputError(f"--{flag} has settings but no rank. Set --{flag}.r, such as 8.")

    @property
    def roles(self) -> tuple[str, ...]:
        """The attribute names of the model's backbones."""
        return ALL_ROLES if self.fusion.requires_text_tower else ROLES

    @property
    def text_tower(self) -> BackboneOptions:
        return BackboneOptions(name=self.vision.name, frozen=True)


@dataclass(kw_only=True)
class OptimizerOptions(Component):
    """The optimizer: AdamW, unless class_path is set."""

    warmup: float = 0.1
    """Fraction of the steps used for learning rate warm-up."""
    weight_decay: float = 0.01
    """Weight decay for matrices. Biases and normalization weights get none."""

    def __post_init__(self) -> None:
        require_flag_in_range("optimizer.warmup", self.warmup, 0, 1)
        require_flag_in_range("optimizer.weight_decay", self.weight_decay, 0)


@dataclass(kw_only=True)
class SchedulerOptions(Component):
    """The learning rate schedule: linear warm-up and decay to zero, unless class_path is set."""

    interval: Literal["step", "epoch"] = "step"
    """How often the scheduler steps. ReduceLROnPlateau steps after each validation."""

    def __post_init__(self) -> None:
        self.require_class_path("lr_scheduler")
