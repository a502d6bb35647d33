# A tiny Llama learns to spell from the manual that comes with Python, byte by byte.
task: {target: lm, params: {tokenizer: bytes, prompts: ["The "]}}
model:
  target: "hf:llama"
  params: {vocab_size: 257, hidden_size: 64, intermediate_size: 176, num_hidden_layers: 2, num_attention_heads: 4}
dataloader:
  train: {target: python_manual, params: {length: 128, part: [0, 0.95]}}
  val: {target: python_manual, params: {length: 128, part: [0.95, 1]}}
  global_batch_size: 16
solver:
  max_iterations: 200
  eval_iterations: 100
  save_iterations: 100
  clip_grad_norm: 1
  optimizer: {target: adamw, params: {lr: 6e-3, betas: [0.9, 0.95], weight_decay: 0.1}}
  scheduler: {target: cosine, params: {warmup_iterations: 20}}
