"""Render the README.md of an exported model."""

import re
from typing import Any

import yaml
from huggingface_hub import ModelCardData

from fusevqa.escaping import escape_markdown, to_single_line
from fusevqa.models.fusion.config import ROLES, TEXT_TOWER
from fusevqa.models.fusion.serialization.format import TRAINING_ANSWERS_FILE, StoredModel

_MAX_ANSWER_TYPES = 12  # With more types than this, the card gives only the overall accuracy.
_USAGE = """```sh
pip install .  # in a checkout of fusevqa {version} or later
```

```python
import fusevqa

fusevqa.load("path/to/this/directory").ask("image.jpg", "What is it?")
```"""


def render_model_card(stored: StoredModel, manifest: dict[str, Any]) -> str:
    """Backbone names are taken from `manifest`, where they contain no local paths."""
    hub_ids = list(dict.fromkeys(source.name for source in stored.structure.sources.values()))
    metadata = ModelCardData(
        library_name="fusevqa", pipeline_tag="visual-question-answering", base_model=hub_ids or None
    )
    paragraphs = [
        f"---\n{metadata.to_yaml()}\n---",
        "# A fusevqa model",
        _describe_architecture(stored, manifest),
        _USAGE.format(version=manifest["fusevqa_version"]),
        *_render_notes(stored, manifest),
        *_render_training_sections(stored.training),
    ]
    return "\n\n".join(paragraphs) + "\n"


def describe_private_data(stored: StoredModel) -> str:
    """Count the user's training data that can be recovered from the model's files."""
    description = f"{len(stored.training_answers or ()):,} training answers"
    for memory_keys in stored.find_fusion_weights("memory.keys"):
        (is_filled,) = stored.find_fusion_weights("memory.is_filled")
        filled_keys = memory_keys[is_filled.bool()]
        image_count = len(filled_keys[:, 0].unique(dim=0))
        description += (
            f", and the embeddings of {image_count:,} training images and of {len(filled_keys):,} "
            "questions about them"
        )
    return description


def _describe_architecture(stored: StoredModel, manifest: dict[str, Any]) -> str:
    vision, text, decoder = (_format_code(manifest["model"][role]["name"]) for role in ROLES)
    class_path = stored.options.fusion.class_path
    fusion = _format_code(class_path) if class_path else "FC+ReLU"
    description = f"{vision} and {text}, fused by {fusion} into a prefix for {decoder}."
    if stored.options.fusion.classifier:
        description += " An answer classifier is mixed into the decoder's output."
    if TEXT_TOWER in stored.files:
        description += " The vision model's text tower selects image patches by the question."
    return description


def _render_notes(stored: StoredModel, manifest: dict[str, Any]) -> list[str]:
    notes = []
    if stored.code_version:
        notes.append(f"It was trained with {_format_code(str(stored.code_version))}.")
    for class_path in filter(None, (stored.options.class_path, stored.options.fusion.class_path)):
        notes.append(
            f"It requires the class {_format_code(class_path)}, whose package must be installed."
        )
    for role in manifest["left_out"]:
        source = stored.structure.sources[role]
        notes.append(
            f"Its frozen {role} backbone is downloaded from {_format_code(source.name)} at "
            f"revision {_format_code(source.revision)}, and verified against a digest."
        )
    if manifest["half"]:
        notes.append("Its matrices are rounded to fp16. Any score below is from before rounding.")
    if stored.calibration:
        notes.append("Its confidences are calibrated on held-out questions.")
    if stored.training_answers:
        notes.append(
            f"It contains {describe_private_data(stored)}. `{TRAINING_ANSWERS_FILE}` lists the "
            "answers."
        )
    return notes


def _render_training_sections(training: dict[str, Any] | None) -> list[str]:
    if not training or "options" not in training:
        return []
    validation, config = training.get("validation"), training["options"]
    step = (validation or training)["step"]
    if validation:
        # Only a checkpoint records a top-level step. Without one, these are a run's best weights.
        score = _describe_validation(validation, was_selected="step" not in training)
    else:
        score = "These weights were not validated."
    config_yaml = yaml.safe_dump(config, sort_keys=False)
    # The fence must be longer than any run of backticks in the config.
    fence = max(["``", *re.findall("`+", config_yaml)], key=len) + "`"
    return [
        "## Data and score",
        f"Trained for {step:,} steps on {training['questions']:,} questions of "
        f"{config['data']['name']}. {score}",
        "## Config",
        f"{fence}yaml\n{config_yaml}{fence}",
    ]


def _describe_validation(validation: dict[str, Any], *, was_selected: bool) -> str:
    question_count = validation["questions"]
    if overlap_count := validation.get("questions_trained_on"):
        return (
            f"It has no validation score: it was trained on {overlap_count:,} of its "
            f"{question_count:,} validation questions, or on their images."
        )
    score = f"**{validation['accuracy']:.2f}**"
    if 0 < len(validation["by_answer_type"]) <= _MAX_ANSWER_TYPES:
        breakdown = ", ".join(
            f"{escape_markdown(answer_type)} {accuracy:.1f}"
            for answer_type, accuracy in validation["by_answer_type"].items()
        )
        score += f" ({breakdown})"
    sentences = [f"It scores {score} on {question_count:,} validation questions."]
    if was_selected:
        sentences.append(
            "These weights were selected on those questions, so the score is slightly optimistic."
        )
    if excluded_count := validation.get("questions_left_out"):
        sentences.append(
            f"Another {excluded_count:,} are excluded, because it was trained on them or on their "
            "images."
        )
    if image_count := validation.get("photos_trained_on"):
        sentences.append(
            f"It was trained on other questions about {image_count:,} of the validation images."
        )
    return " ".join(sentences)


def _format_code(text: str) -> str:
    """Return a Markdown code span that untrusted `text` cannot break out of."""
    return "`{}`".format(to_single_line(text).replace("`", "'"))
