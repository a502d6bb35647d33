"""Compiles a model's blocks for training, and goes on eagerly where that fails."""

import logging
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from dstrain.errors import first_line

_CACHE_VARIABLE = "TORCHINDUCTOR_CACHE_DIR"
# Graphs that a block may need besides one for each image size: for other views, or while another part is trained.
_SPARE_GRAPHS = 3

log = logging.getLogger(__name__)


class Compiler:
    """Evaluation and generation stay eager, as their many shapes would each be compiled anew."""

    def __init__(self, model: nn.Module, *, deterministic: bool, image_sizes: int = 0) -> None:
        self._model, self._static_graphs = model, max(image_sizes, 1) + _SPARE_GRAPHS
        self._options: dict[str, Any] = {"deterministic": True} if deterministic else {}
        self._replays = False
        self.active = vars(model)["is_compiled"] = True
        _keep_cache_between_runs()

    def compile_block(self, forward: Callable[..., Any], eager: Callable[..., Any], allowance: int | None) -> Any:
        """`forward` as one graph that stores at most `allowance` bytes. `eager` serves whenever that does not run."""
        from dstrain.engine.partitioner import BudgetPartitioner

        budget = {} if allowance is None else {"custom_partitioner_fn": BudgetPartitioner(allowance)}
        return _Compiled(self, partial(torch.compile, forward, fullgraph=True, options=self._options | budget), eager)

    def compile_whole(self, forward: Callable[..., Any], *, cuda_graph: bool) -> Any:
        """With `cuda_graph`, the kernels of the forward and of the backward pass are each launched in one call."""
        self._replays = cuda_graph
        options = self._options | ({"triton.cudagraphs": True} if cuda_graph else {})
        return _Compiled(self, partial(torch.compile, forward, options=options), forward)

    def begin_update(self) -> None:
        if self._replays:
            torch.compiler.cudagraph_mark_step_begin()

    def give_up(self, cause: str) -> None:
        self.active = vars(self._model)["is_compiled"] = False
        log.info(f"The model is not compiled, and trains eagerly: {cause}")


class _Compiled:
    """A shape that stays gets kernels of its own. If shapes keep changing, one graph serves them all."""

    def __init__(self, compiler: Compiler, compile: Callable[..., Any], eager: Callable[..., Any]) -> None:
        self._compiler, self._eager, self._graphs = compiler, eager, 0
        self._static, self._dynamic = compile(dynamic=False), compile(dynamic=True)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        compiler = self._compiler
        if not (compiler.active and torch.is_grad_enabled()):
            return self._eager(*args, **kwargs)
        counts = torch._dynamo.utils.counters["stats"]
        before = counts["unique_graphs"]
        try:
            with (
                # Blocks of one class share the compiler's limit, so each block has a count of its own instead.
                torch._dynamo.config.patch(recompile_limit=2**12, accumulated_recompile_limit=2**12),
                # They also share graphs, so a hook within one block must be a reason to compile it separately.
                torch._dynamo.config.patch(skip_nnmodule_hook_guards=False),
                # Otherwise a backward pass that cannot be compiled would fail too late to go on without it.
                torch._functorch.config.patch(force_non_lazy_backward_lowering=True),
            ):
                result = (self._static if self._graphs < compiler._static_graphs else self._dynamic)(*args, **kwargs)
        except (torch._dynamo.exc.TorchDynamoException, torch._inductor.exc.InductorError) as error:
            compiler.give_up(first_line(getattr(error, "inner_exception", error)))
            return self._eager(*args, **kwargs)
        self._graphs += counts["unique_graphs"] > before
        if self._graphs > compiler._static_graphs + _SPARE_GRAPHS:
            compiler.give_up("what it computes keeps changing.")
        # The next replay of a CUDA graph overwrites its outputs, which a task may want to keep.
        return tree_map_only(Tensor, Tensor.clone, result) if compiler._replays else result


def _keep_cache_between_runs() -> None:
    """torch sets the variable to a temporary folder, which a cluster clears after each job."""
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    if os.environ.get(_CACHE_VARIABLE, default_cache_dir()) == default_cache_dir():
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        os.environ[_CACHE_VARIABLE] = str(cache / "dstrain/compiled")
