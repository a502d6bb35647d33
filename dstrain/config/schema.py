"""The typed form of a config file."""

from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    field_validator,
    model_validator,
)

from dstrain.config.sizes import read_size


def _refuse_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _rising(bounds: tuple[float, float]) -> tuple[float, float]:
    if bounds[0] > bounds[1]:
        raise ValueError("should have its lower bound first")
    return bounds


def _recomputation(value: Any) -> Any:
    if value is None or value is False or value in ("auto", "none", "full"):
        return value or "none"
    try:
        return read_size(value)
    except ValueError:
        raise ValueError("should be auto, none, full, or a size such as 2GiB") from None


_NUMBER = BeforeValidator(_refuse_bool)
Count = Annotated[int, Field(gt=0), _NUMBER]
Natural = Annotated[int, Field(ge=0), _NUMBER]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False), _NUMBER]
NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False), _NUMBER]
Fraction = Annotated[float, Field(ge=0, le=1), _NUMBER]
Patterns = Annotated[list[str], BeforeValidator(_listed)]
_Number = TypeVar("_Number")
Bounds = Annotated[tuple[_Number, _Number], AfterValidator(_rising)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    def changed(self, values: dict[str, Any]) -> Self:
        """A copy with other values at these dotted keys. They are not checked."""
        copy = self
        for key, value in values.items():
            name, _, rest = key.partition(".")
            copy = copy.model_copy(update={name: getattr(copy, name).changed({rest: value}) if rest else value})
        return copy


class Component(Section):
    """A built-in name or an import path, with its keyword arguments."""

    target: str
    """A built-in name, or an import path such as `my_project.Net`."""
    params: dict[str, Any] = {}
    """The target's keyword arguments."""

    @model_validator(mode="before")
    @classmethod
    def _expand_shorthand(cls, value: Any) -> Any:
        if isinstance(value, str):
            return {"target": value}
        if isinstance(value, dict) and value.get("params", {}) is None:
            return value | {"params": {}}
        return value

    @field_validator("target")
    @classmethod
    def _built_ins_in_any_case(cls, target: str) -> str:
        return target.lower() if target.isidentifier() else target


class Rule(Section):
    """Rate and decay for some parameters. For each setting, the first rule that gives it wins."""

    match: Patterns = ["*"]
    """Shell-style patterns for parameter or module names."""
    max_ndim: Natural | None = None
    """Only tensors with at most this many dimensions: 1 selects biases and norm layers."""
    lr_scale: NonNegative | None = None
    """A factor on the learning rate."""
    weight_decay: NonNegative | None = None
    """A weight decay in place of the optimizer's."""
    trust_ratio: bool | None = None
    """False exempts the parameters from the scaling of LARS and LAMB."""


class Task(Component):
    target: str = "classification"


class Scheduler(Component):
    target: str = "constant"


class Optimizer(Component):
    target: str = "adamw"
    rules: list[Rule] = []
    """Other learning rates or weight decay for some parameters."""
    layer_decay: Annotated[float, Field(gt=0, le=1)] | None = None
    """Each layer below the top one gets this factor of the rate of the layer above it."""


class Optimization(Section):
    """How one part of a task is updated."""

    optimizer: Optimizer = Optimizer()
    """`sgd`, `adam`, `adamw`, `lars`, `lamb`, or an import path."""
    scheduler: Scheduler = Scheduler()
    """`constant`, `cosine`, `linear`, `step`, `plateau`, or an import path."""
    clip_grad_norm: NonNegative | None = None
    """Clips the norm of the whole gradient to this value."""
    freeze: Patterns = []
    """Patterns for parameters or modules that do not learn."""


class Ema(Section):
    decay: Fraction = 0.9999
    """The share of the average that each update keeps."""


class EarlyStopping(Section):
    patience: Count = 3
    """The run stops after this many evaluations in a row without a better `best_metric`."""
    min_delta: NonNegative = 0
    """How much better it must be to count."""


class Solver(Optimization):
    max_epochs: Count | None = None
    """The run's length. Give this or `max_iterations`."""
    max_iterations: Count | None = None
    """The run's length in updates."""
    parts: dict[str, Optimization] = {}
    """The further optimizers of a task that has several, such as a discriminator's."""
    precision: Literal["auto", "fp32", "bf16", "fp16", "fp8"] = "auto"
    """`auto` is bf16 where the hardware has it, fp16 on older GPUs, and otherwise fp32. `fp8` is bf16 with the blocks'
    linear layers in 8 bits."""
    weights: Literal["auto", "fp32", "half"] = "auto"
    """`half` computes with 16-bit copies of fp32 masters. `auto` does so for transformers models and on ZeRO-3."""
    ema: Ema | None = None
    """A moving average of weights and buffers. Its metrics have the prefix `ema_`."""
    activation_checkpointing: Annotated[Literal["auto", "none", "full"] | int, BeforeValidator(_recomputation)] = "auto"
    """`none`, `full` for every repeated block, or a budget such as `2GiB` for what a pass stores for its backward pass.
    `auto` sets a budget only if memory is short."""
    memory_limit: Annotated[int, BeforeValidator(read_size)] | None = None
    """The memory that a rank may use, such as `40GiB`: on its GPU, or else as a process. By default what is free."""
    sync_bn: bool = False
    """Computes BatchNorm's statistics over the micro-batches of all ranks."""
    precise_bn_samples: Count | None = None
    """Recompute BatchNorm's statistics from this many training samples before each evaluation."""
    compile: bool | Literal["auto"] = "auto"
    """Whether the repeated blocks are compiled. `auto` does so for a run on GPUs that is long enough to gain."""
    deterministic: bool = False
    """Use only repeatable GPU kernels, which a bit-for-bit resume on a GPU needs."""
    eval_epochs: Count = 1
    """The epochs between evaluations. The last update is always evaluated."""
    eval_iterations: Count | None = None
    """The updates between evaluations, in place of `eval_epochs`."""
    best_metric: str | None = None
    """The metric that selects `best.safetensors`, by default the task's. `ema_top1` selects averaged weights."""
    best_mode: Literal["min", "max"] | None = None
    """Whether the lowest or the highest `best_metric` is the best. Needed only if the task does not know."""
    early_stopping: EarlyStopping | None = None
    """Ends the run once the evaluations no longer improve."""
    preview_iterations: Count = 1000
    """The updates between the pictures in `images/`."""
    save_iterations: Count | None = None
    """The updates between checkpoints. By default each epoch is saved, and at least every 30 minutes."""
    keep_checkpoints: Count = 3
    """How many of the newest checkpoints are kept, besides the best one."""
    save_buffer: ByteSize | None = None
    """Host memory per rank that holds a checkpoint while it is written."""
    max_skipped_updates: Count = 25
    """The run stops after this many updates in a row with a non-finite loss or gradient."""
    stall_timeout: Positive = 900
    """Seconds without progress on any rank after which the job ends."""

    def eval_interval(self, steps_per_epoch: int) -> int:
        return self.eval_iterations or self.eval_epochs * steps_per_epoch

    @model_validator(mode="after")
    def _no_contradiction(self) -> Self:
        if self.max_epochs and self.max_iterations:
            raise ValueError("give max_epochs or max_iterations, not both")
        if self.weights == "half" and self.precision == "fp32":
            raise ValueError("weights: half needs a precision other than fp32")
        return self


class Dataloader(Section):
    train: Component | None = None
    """The training set."""
    val: Component | None = None
    """The validation set, if there is one."""
    global_batch_size: Count | None = None
    """Samples per update, over all ranks."""
    micro_batch_size: Count | Literal["auto"] = "auto"
    """Samples per rank and pass. `auto` is the rank's whole share, or less if memory is short."""
    eval_batch_size: Count | None = None
    """Samples per rank and pass in evaluation. By default the micro-batch."""
    num_workers: Natural | Literal["auto"] = "auto"
    """Loader processes per rank."""
    shuffle: bool = True
    """Whether each epoch has an order of its own."""
    progressive_sizes: list[Count] = []
    """Sides of the training images, each used for an equal share of the run."""
    max_unreadable_share: Fraction = 0.05
    """The share of unreadable samples above which the run stops."""


class Config(Section):
    seed: Annotated[Natural, Field(lt=2**32)] = 0
    """Seeds the initial weights, the order of samples, the augmentation and dropout."""
    task: Task = Task()
    """What is learned: the losses and metrics."""
    model: Component
    """A built-in name, `timm:NAME`, `hf:NAME`, or an import path."""
    dataloader: Dataloader
    """The data and its batches."""
    solver: Solver = Solver()
    """The run's length, optimizer, precision, evaluation and checkpoints."""
    callbacks: list[Component] = []
    """Your own subclasses of `dstrain.Callback`, each as an import path with params."""
    load_path: str | None = None
    """The weights that training starts from."""
    fresh_weights: Patterns = []
    """Patterns for tensors or modules that are not read from `load_path`. A head that does not fit needs none."""
    deepspeed: str | dict[str, Any] = "auto"
    """`auto`, a name from `ds_configs/`, the path of a DeepSpeed JSON file, or such JSON as a mapping."""
