"""ZeRO stages 1 to 3, where DeepSpeed reduces the gradients and steps each rank's share."""

import torch
from deepspeed.utils import safe_get_full_fp32_param
from torch import Tensor, nn

from dstrain.engine.gathering import gather_with_their_blocks
from dstrain.engine.gradient_order import GradientOrder
from dstrain.engine.part_engine import Groups, MakeOptimizer, PartEngine
from dstrain.engine.partitions import FlatGroups, SplitParameters
from dstrain.errors import UserError
from dstrain.optim.trust_ratio import TrustRatioOptimizer


class ShardedEngine(PartEngine):
    def whole_master(self, parameter: nn.Parameter) -> Tensor:
        return safe_get_full_fp32_param(parameter).to(self.layout.device)

    def _start(self, groups: Groups, make_optimizer: MakeOptimizer) -> None:
        self._start_engine(make_optimizer(groups))
        zero, stage = self._engine.optimizer, self.layout.stage
        self.optimizer = zero.optimizer  # DeepSpeed builds Adagrad anew
        self.partitions = (SplitParameters if stage == 3 else FlatGroups)(zero, self._names)
        if isinstance(self.optimizer, TrustRatioOptimizer):  # its norms are those of whole tensors
            self.optimizer.places = {
                each.master: [part.place for part in each.segments] for each in self.partitions.all
            }
        self._order = GradientOrder(zero, stage, self.module, self._names) if stage >= 2 else None
        self._hooks += self._order.hooks if self._order else []
        if stage == 3:
            gather_with_their_blocks(self.module, zero)

    def _backward(self, loss: Tensor) -> None:
        if self._order:
            self._order.begin(loss)
        self._engine.optimizer.override_loss_scale(self.loss_scale.scale)
        try:
            self._engine.backward(loss, scale_wrt_gas=False)
        except RuntimeError as error:
            if self.layout.stage == 3 and "invalid gradient" in str(error) and "[0]" in str(error):
                raise UserError(
                    "The loss reads weights outside their modules, where ZeRO-3 has not gathered them. For a penalty "
                    "on the weights, use the optimizer's weight_decay, or else zero0, zero1 or zero2."
                ) from None
            raise

    def _step(self) -> Tensor:
        """Gives unused parameters a zero gradient on stage 1, and lets DeepSpeed take the step."""
        zero = self._engine.optimizer
        for parameter in self.trained if self.layout.stage == 1 else []:
            # Another rank may have used it, and all must reduce the same gradients.
            if zero.get_gradient_for_reduction(parameter) is None:
                parameter.grad = torch.zeros_like(parameter)
                if zero.use_grad_accum_attribute:
                    zero._fill_param_grad_accum_attribute(parameter)
        self.applied = True  # for the optimizer's hooks, which run only if it is
        self._engine.step()
        self.applied = self._engine.was_step_applied()
        norm = self._engine.get_global_grad_norm() if self.applied else torch.inf
        device = self.layout.device
        return norm.to(device) if isinstance(norm, Tensor) else torch.full((), norm, device=device)
