"""What a user asks of a run besides its config. The command line and the Python API both build this."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Request:
    """Each field is the flag of the same name, which `dstrain train --help` describes."""

    __pydantic_config__ = {"coerce_numbers_to_str": True}  # noqa: RUF012

    config_file: str | None = None
    trust_config: bool = False
    output: str | None = None
    name: str | None = None
    timestamp: bool = False
    load_path: str | None = None
    auto_resume: bool = False
    resume_name: str | None = None
    accept_changes: bool = False
    evaluate: bool = False
    phase: str = "train"
    seed: int | None = None
    amp: bool = False
    sync_bn: bool = False
    log_frequency: int = 10
    tensorboard: bool = False
    wandb: bool = False
    mlflow: bool = False
    profile: bool = False
    debug: bool = False
    # The flags of other trainers, from dstrain/compat/flags.py.
    model_type: str | None = None
    model_dir: str | None = None
    work_dir: str | None = None
    resume_from: str | None = None
    only_weights: bool = False
    nocudnn: bool = False

    @property
    def trackers(self) -> list[str]:
        return [name for name in ("wandb", "mlflow") if getattr(self, name)]
