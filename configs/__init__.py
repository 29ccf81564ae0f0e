"""The shipped training recipes and systems. Their names are accepted in place of a YAML path."""

from pathlib import Path

from fusevqa.paths import STARTER, expand_user_path


def get_shipped_configs() -> dict[str, Path]:
    return {path.stem: path for path in sorted(Path(__file__).parent.glob("*.yaml"))}


def find_config(name: str) -> Path | None:
    """Resolve `name` to an existing file, or else to a shipped config.

    A shipped config is named as `x`, `x.yaml` or `configs/x.yaml`.
    """
    path = expand_user_path(name)
    if path.is_file():
        return path
    return get_shipped_configs().get(path.as_posix().removeprefix("configs/").removesuffix(".yaml"))


def list_shipped_systems() -> list[str]:
    configs = get_shipped_configs()
    return [STARTER, *(name for name, path in configs.items() if "class_path:" in path.read_text())]


def list_shipped_recipes() -> list[str]:
    systems = list_shipped_systems()
    return [name for name in get_shipped_configs() if name not in systems]
