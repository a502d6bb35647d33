"""Writes checkpoints with DeepSpeed's own `save_checkpoint`, after one update of plain SGD."""

import sys

import deepspeed
import torch
import torch.nn.functional as F

from dstrain.distributed.watchdog import exit_now
from dstrain.engine.start import start_ranks
from support import plain
from support.launch import SPLIT

start_ranks()
sections = {f"stage{stage}": {"zero_optimization": {"stage": stage}} for stage in range(3)}
sections |= {"stage3": {"zero_optimization": SPLIT}, "half": sections["stage2"] | {"bf16": {"enabled": True}}}
for name, section in sections.items():
    model = plain.fresh()
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.1)
    settings = section | {"train_batch_size": 32, "gradient_clipping": 0, "zero_allow_untested_optimizer": True}
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=settings)[0]
    inputs, labels = next(plain.batches(1))
    engine.backward(F.cross_entropy(engine(inputs.bfloat16() if name == "half" else inputs), labels))
    engine.step()
    engine.save_checkpoint(f"{sys.argv[-1]}/{name}", client_state={"epoch": 1})
torch.distributed.barrier()
exit_now(0)
