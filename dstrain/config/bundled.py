"""The recipes and DeepSpeed configs that come with dstrain."""

from pathlib import Path

from dstrain.errors import UserError

_PACKAGE = Path(__file__).resolve().parents[1]
# They lie beside the package in a checkout, and inside it once it is installed.
_HOME = _PACKAGE if (_PACKAGE / "ds_configs").is_dir() else _PACKAGE.parent
MODEL_CONFIGS, DS_CONFIGS = _HOME / "model_configs", _HOME / "ds_configs"


def recipes() -> dict[str, Path]:
    """Returns the recipes by name, such as demo/classification. Files at the top or in `common` are only bases."""
    paths = [path for path in sorted(MODEL_CONFIGS.glob("*/**/*.yaml")) if path.parent.name != "common"]
    return {path.relative_to(MODEL_CONFIGS).with_suffix("").as_posix(): path for path in paths}


def deepspeed_configs() -> dict[str, Path]:
    return {path.stem: path for path in sorted(DS_CONFIGS.glob("*.json"))}


def find_recipe(name: str) -> Path | None:
    """Finds a recipe by its name, its path in a checkout, or the last part of its name if that is unique."""
    known = recipes()
    if path := known.get("demo/classification" if name == "demo" else name):
        return path
    if name.startswith("model_configs/"):
        return known.get(name.removeprefix("model_configs/").removesuffix(".yaml"))
    matches = [full for full in known if full.rpartition("/")[2] == name]
    if len(matches) > 1:
        raise UserError(f"Several recipes are named {name}: give {' or '.join(matches)}.")
    return known[matches[0]] if matches else None
