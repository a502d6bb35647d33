"""ZeRO stage 0. dstrain takes the optimizer's step, as DeepSpeed's applies non-finite gradients and misscales fp16."""

from typing import Any

import torch
from torch import Tensor, nn

from dstrain.distributed import ranks
from dstrain.engine.buffers import apply_in_buckets
from dstrain.engine.part_engine import Groups, MakeOptimizer, PartEngine
from dstrain.engine.partitions import Replicated


class ReplicatedEngine(PartEngine):
    def whole_master(self, parameter: nn.Parameter) -> Tensor:
        return self._masters[parameter].detach()

    def _start(self, groups: Groups, make_optimizer: MakeOptimizer) -> None:
        half = self.layout.precision.half_weights
        self._masters = {p: nn.Parameter(p.detach().float()) if half else p for p in self.trained}
        self.optimizer = make_optimizer([g | {"params": [self._masters[p] for p in g["params"]]} for g in groups])
        self._start_engine(self.optimizer)
        self._engine.enable_backward_allreduce = False
        self._hooks += [p.register_post_accumulate_grad_hook(self._add_to_master) for p in self.trained if half]
        for parameter, master in self._masters.items() if half else []:
            master.data.copy_(parameter)  # the engine has given every rank the weights of rank 0
        self.partitions = Replicated(self._masters, self._names)
        self._skips_on_device = _prepare_skipping_on_device(self.optimizer)

    def _backward(self, loss: Tensor) -> None:
        self._engine.backward(loss * self.loss_scale.scale, scale_wrt_gas=False)

    def _add_to_master(self, parameter: Any) -> None:
        master = self._masters[parameter]
        master.grad = parameter.grad.float() if master.grad is None else master.grad.add_(parameter.grad)
        parameter.grad = None

    def _step(self) -> Tensor:
        gradients = self._averaged_gradients()
        norm = nn.utils.get_total_norm(gradients, foreach=True) / self.loss_scale.scale
        divisor = None
        if self._clip or self.loss_scale.scale != 1:
            excess = ((norm + 1e-6) / self._clip).clamp(min=1) if self._clip else torch.ones_like(norm)
            divisor = excess * self.loss_scale.scale
        self.applied = norm.isfinite() if self._skips_on_device else bool(norm.isfinite())
        if isinstance(self.applied, Tensor):
            # The interface through which torch's GradScaler has a fused kernel divide the gradients, or do nothing.
            vars(self.optimizer).update(grad_scale=divisor, found_inf=(~self.applied).float())
            self.optimizer.step()
        elif self.applied:
            if divisor is not None:
                torch._foreach_div_(gradients, divisor)
            self.optimizer.step()
        self.optimizer.zero_grad()
        self.partitions.refresh_working_copies()
        return norm

    def _averaged_gradients(self) -> list[Tensor]:
        gradients = []
        for master in self._masters.values():
            # The higher stages treat an unused parameter as one with a zero gradient, and so must this one.
            if master.grad is None:
                master.grad = torch.zeros_like(master)
            gradients.append(master.grad)
        count = self.layout.dims.data_size
        if count > 1:
            apply_in_buckets(gradients, lambda flat: ranks.all_sum(flat.div_(count)))
        return gradients


def _prepare_skipping_on_device(optimizer: torch.optim.Optimizer) -> bool:
    """Returns whether the optimizer can skip a step by a flag on the device, as torch's fused ones can."""
    if type(optimizer) not in (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW):
        return False
    if not optimizer.defaults["fused"] or optimizer.defaults.get("dampening"):
        return False
    # A first step that is skipped would leave SGD's momentum uninitialised. Without dampening, zeros act alike.
    for group in optimizer.param_groups:
        for master in group["params"] if group.get("momentum") else []:
            optimizer.state[master]["momentum_buffer"] = torch.zeros_like(master)
    return True
