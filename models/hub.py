"""Loads pretrained models from a hub id or a directory, without running remote code."""

import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from transformers.utils import cached_file, logging

from fusevqa.data.cache import get_cached_digest
from fusevqa.data.io.hub import reject_gated_repository
from fusevqa.errors import InputError, format_truncated_list, summarize_error
from fusevqa.files import compute_content_digest
from fusevqa.paths import expand_user_path

# Unless this is set, transformers asks a hub service to convert repositories without safetensors.
_DISABLE_CONVERSION_VARIABLE = "DISABLE_SAFETENSORS_CONVERSION"
# ViLT's published config has the pre-release name of its class.
_RENAMED_CLASSES = {"ViltForVisualQuestionAnswering": "ViltForQuestionAnswering"}
_SENTENCEPIECE_SPACE = "\u2581"
WEIGHT_OPTIONS = {
    # By default, a model on a GPU downloads kernels from the hub and runs them.
    "use_kernels": False,
    "weights_only": True,  # Unpickle only tensors from a .bin file.
    "output_loading_info": True,
    # `require_complete_weights` names these keys. transformers' error refers to a silenced log.
    "ignore_mismatched_sizes": True,
}


@contextmanager
def silence_transformers() -> Iterator[None]:
    """Hide transformers' warnings and progress bars, except those of downloads.

    Its load report lists unused poolers as missing. `require_complete_weights` replaces it.
    """
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    hook = logging.set_tqdm_hook(lambda _, args, kwargs: logging.EmptyTqdm(*args, **kwargs))
    try:
        yield
    finally:
        logging.set_tqdm_hook(hook)
        logging.set_verbosity(verbosity)


@contextmanager
def translate_load_errors(name: str) -> Iterator[None]:
    """Load silently, and convert any failure to load the model `name` into an `InputError`."""
    was_variable_set = _DISABLE_CONVERSION_VARIABLE in os.environ
    os.environ.setdefault(_DISABLE_CONVERSION_VARIABLE, "1")
    try:
        with silence_transformers():
            yield
    except (InputError, MemoryError):
        raise
    except Exception as error:  # An invalid config value can raise almost any exception type.
        reject_gated_repository(error, name)
        if "trust_remote_code" in str(error):
            raise InputError(
                f"{name} requires remote code, which fusevqa never runs. Use a conversion to "
                "transformers' built-in classes, whose hub id often ends in -hf."
            ) from error
        if "torchvision" in str(error).lower() and not find_spec("torchvision"):
            raise InputError(
                f"The image processor of {name} requires torchvision. Run "
                "`pip install torchvision`, or use another model."
            ) from error
        raise InputError(
            f"Cannot load the model {name}: {summarize_error(error)}. Pass a complete model "
            "directory or a reachable hub id (a private repository requires `hf auth login`)."
        ) from error
    finally:
        if not was_variable_set:
            os.environ.pop(_DISABLE_CONVERSION_VARIABLE, None)


def load_pretrained(auto_class: Any, name: str, **kwargs: Any) -> Any:
    """Call `auto_class.from_pretrained`, for a config, tokenizer, processor or model."""
    with translate_load_errors(name):
        loaded = auto_class.from_pretrained(_expand_user(name), trust_remote_code=False, **kwargs)
    if _has_empty_vocabulary(getattr(loaded, "tokenizer", loaded)):
        raise InputError(
            f"Cannot load {name}: tokenizer files are missing. Use a complete copy of the model."
        )
    return loaded


def load_weights(auto_class: Any, name: str, **kwargs: Any) -> Any:
    """Load a model whose files must match its config exactly."""
    model, loading_info = load_pretrained(auto_class, name, **WEIGHT_OPTIONS, **kwargs)
    return require_complete_weights(name, model, loading_info)


def require_complete_weights(
    name: str, model: Any, loading_info: dict[str, Any], *, is_submodel: bool = False
) -> Any:
    """Return `model`, unless transformers initialized weights randomly or ignored stored ones.

    With `is_submodel`, the files may also contain other heads and towers.
    """
    missing_keys = [key for key in loading_info["missing_keys"] if not _is_pooler(model, key)]
    module_prefixes = tuple(f"{child}." for child, _ in model.base_model.named_children())
    unexpected_keys = [
        key
        for key in loading_info["unexpected_keys"]
        if not is_submodel
        or key.removeprefix(f"{model.base_model_prefix}.").startswith(module_prefixes)
    ]
    mismatched_keys = [key for key, *_ in loading_info["mismatched_keys"]]
    require_matching_keys(name, missing_keys, unexpected_keys, mismatched_keys)
    return model


def require_matching_keys(
    name: object,
    missing_keys: Collection[str],
    unexpected_keys: Collection[str],
    mismatched_keys: Collection[str],
) -> None:
    for keys, problem in (
        (mismatched_keys, "mismatched shapes"),
        (missing_keys, "missing keys"),
        (unexpected_keys, "unexpected keys"),
    ):
        if keys:
            key_list = format_truncated_list(sorted(keys))
            raise InputError(
                f"Cannot load {name}: {problem} in state_dict: {key_list}. Check that the weights "
                "are complete and match the config."
            )


def get_architectures(config: Any) -> list[str]:
    """Return `config.architectures`, with renamed classes under their current names."""
    return [_RENAMED_CLASSES.get(name, name) for name in config.architectures or ()]


def get_revision(name: str) -> str:
    """Identify the weights by their hub commit, or by a hash of a local directory's files."""
    directory = Path(_expand_user(name))
    if not directory.is_dir():
        return get_model_directory(name).name
    compute_digest = partial(compute_content_digest, directory, "*")
    return get_cached_digest("model folder", directory, compute_digest)


def get_model_directory(name: str, revision: str | None = None) -> Path:
    """Return the local directory of the model's files, such as its snapshot in the hub cache."""
    with translate_load_errors(name):
        return Path(cached_file(_expand_user(name), "config.json", revision=revision)).parent


def _has_empty_vocabulary(tokenizer: Any) -> bool:
    """Without a vocabulary file, transformers builds a tokenizer of only the special tokens."""
    if not hasattr(tokenizer, "get_added_vocab"):
        return False
    special = {*tokenizer.get_added_vocab(), *tokenizer.all_special_tokens, _SENTENCEPIECE_SPACE}
    return len(tokenizer) <= len(special)


def _is_pooler(model: Any, key: str) -> bool:
    """The poolers of ViT and BERT are unused, and some checkpoints omit them."""
    return key.startswith("pooler.") and hasattr(model, "pooler")


def _expand_user(name: str) -> str:
    return str(expand_user_path(name)) if name.startswith("~") else name
