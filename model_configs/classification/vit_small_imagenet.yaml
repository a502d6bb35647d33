# ViT-S/16 from scratch.
base: ../imagenet.yaml
model: {target: "timm:vit_small_patch16_224", params: {drop_path_rate: 0.1}}
dataloader: {global_batch_size: 1024, micro_batch_size: 128}
solver:
  optimizer:
    params: {lr: 1e-3}
    rules:
      - {match: [pos_embed, cls_token], weight_decay: 0}
      - {max_ndim: 1, weight_decay: 0}
  scheduler: {target: cosine, params: {warmup_epochs: 5, min_lr: 1e-5}}
  clip_grad_norm: 1
