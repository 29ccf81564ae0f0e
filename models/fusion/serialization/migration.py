"""Read what earlier releases stored. Release 0.1.0 wrote format 1 ("v1"), and 0.2.0 format 2.

tests/released/ holds the files of both. Strings in this module must match those files exactly.
"""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml

from fusevqa.data.contamination import SelectionSplit
from fusevqa.models.fusion.config import ROLES
from fusevqa.models.fusion.fusions.answer_scores import PAD_TOKEN_ID
from fusevqa.models.fusion.serialization.format import FUSION, Manifest, StoredModel, Weights
from fusevqa.paths import STARTER

# A v1 manifest lists no files. These are the ones that a v1 export must have, and may have.
V1_REQUIRED_FILES = ("text/tokenizer_config.json", "decoder/tokenizer_config.json")
V1_BACKBONE_FILES = tuple(
    f"{role}/{filename}"
    for role in ROLES
    for filename in (
        *("config.json", "generation_config.json", "model.safetensors", "preprocessor_config.json"),
        *("tokenizer_config.json", "tokenizer.json", "added_tokens.json", "spiece.model"),
        "chat_template.jinja",
    )
)
_V1_FUSION_LAYER_RENAMES = {
    "cells": "image_projection",
    "words": "text_projection",
    "places": "positions",
    "found_norm": "attended_norm",
}
_V1_CARD = """---
library_name: fusevqa
pipeline_tag: visual-question-answering
---

# A fusevqa model

`{vision}` and `{text}`, fused by FC+ReLU into a prefix for `{decoder}`.

```python
import fusevqa

fusevqa.load("path/to/this/folder").ask("photo.jpg", "What is it?")
```
"""
_V1_CARD_TRAINING_SECTIONS = """
## Data and score

Trained for {validation[step]:,} steps on {questions:,} questions of {options[data][name]}. \
It scores **{validation[accuracy]:.2f}** ({breakdown}) on {validation[questions]:,} validation \
questions. These weights were chosen on those questions, so the score flatters them a little.

## Config

```yaml
{config_yaml}```
"""


def upgrade_v1_checkpoint_entry(
    entry: dict[str, Any], state_dict_keys: Iterable[str]
) -> dict[str, Any]:
    """Add format 2's weight locations ("places") and training data index ("seen")."""
    locations = {
        f"{role}.{key}": (role, hub_name)
        for role, hub_names in entry["hub_names"].items()
        for key, hub_name in hub_names.items()
    }
    for key in state_dict_keys:
        group, _, name = key.partition(".")
        if group == FUSION:
            locations[key] = (FUSION, _rename_v1_fusion_weight(name))
    # Format 1 recorded the hashes of the training images, but nothing about the questions.
    return entry | {"places": locations, "seen": {"marks": entry["trained_on"]}}


def upgrade_v1_fusion_weights(weights: Weights) -> Weights:
    return {_rename_v1_fusion_weight(name): tensor for name, tensor in weights.items()}


def _rename_v1_fusion_weight(name: str) -> str:
    layer, separator, suffix = name.partition(".")
    return _V1_FUSION_LAYER_RENAMES.get(layer, layer) + separator + suffix


def infer_v1_selection_data(manifest: Manifest) -> SelectionSplit | None:
    """A v1 manifest has no `chosen_on`, but its run's options determine the validation split."""
    data_options = (manifest.training or {}).get("options", {}).get("data")
    if not data_options:
        return None
    split = data_options["train_split"] if data_options["held_out_photos"] else "val"
    return SelectionSplit(data_options["name"], split)


def is_unedited_v1_card(path: Path, manifest: Manifest) -> bool:
    """A v1 manifest has no digest of its model card, so render that card again and compare."""
    if manifest.format_version != 1:
        return False
    expected = _V1_CARD.format_map({role: manifest.model[role]["name"] for role in ROLES})
    if training := manifest.training:
        accuracies = training["validation"]["by_answer_type"]
        expected += _V1_CARD_TRAINING_SECTIONS.format(
            **training,
            breakdown=", ".join(f"{name} {accuracy:.1f}" for name, accuracy in accuracies.items()),
            config_yaml=yaml.safe_dump(training["options"], sort_keys=False),
        )
    return path.read_text(errors="replace") == expected


def get_training_answers(stored: StoredModel, tokenizer: Any) -> tuple[str, ...]:
    """Release 0.2.0 stored no `training_answers`, so decode its scorer's whole vocabulary."""
    if stored.training_answers is not None:
        return stored.training_answers
    if _is_trained_on_public_data(stored):
        return ()
    answers = (
        tokenizer.decode(token_ids[token_ids != PAD_TOKEN_ID], skip_special_tokens=True).strip()
        for vocabulary in stored.find_fusion_weights("scorer.token_ids")
        for token_ids in vocabulary
    )
    return tuple(dict.fromkeys(filter(None, answers)))


def _is_trained_on_public_data(stored: StoredModel) -> bool:
    options = (stored.training or {}).get("options")
    if options and options["data"]["name"] in ("custom", "hub"):
        return False
    if options and options["init_from"] in (None, STARTER):
        return True
    # The data of the `init_from` run is unknown, but a user's images have the collection name "".
    return bool(stored.trained_on) and "" not in stored.trained_on.perceptual_hashes
