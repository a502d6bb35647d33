"""Reading PyTorch's pickle files without running anything that they name."""

import pickle
import re
import warnings
import zipfile
from typing import Any

import torch

from dstrain.checkpoint.location import Location
from dstrain.errors import UserError

# Settings that trainers commonly store beside their weights. They are read as `InertObject`s.
_IGNORED_CLASSES = re.compile(
    r"(deepspeed|numpy|omegaconf|easydict|pathlib|datetime)\..*|argparse\.Namespace|types\.SimpleNamespace"
)


class InertObject:
    """Replaces a pickled object. It keeps the object's attributes and runs none of its code."""

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self.attributes = state


def load_pickle(file: Location) -> Any:
    with file.on_disk() as path, warnings.catch_warnings(action="ignore"):
        try:
            zipped = zipfile.is_zipfile(path)
            named = torch.serialization.get_unsafe_globals_in_checkpoint(path) if zipped else []
            if code := [name for name in named if not _IGNORED_CLASSES.fullmatch(name)]:
                raise UserError(
                    f"{file} holds pickled code ({', '.join(sorted(code)[:3])}), which dstrain never runs. "
                    "Save the model's state_dict() alone."
                )
            with torch.serialization.safe_globals([(type("InertObject", (InertObject,), {}), name) for name in named]):
                return torch.load(path, map_location="cpu", weights_only=True, mmap=zipped)
        except (pickle.UnpicklingError, RuntimeError, ValueError, EOFError, LookupError, OSError) as error:
            raise UserError(
                f"{file} is damaged, or is not a file of plain weights that loads without running code."
            ) from error
