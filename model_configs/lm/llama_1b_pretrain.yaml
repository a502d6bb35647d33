# A Llama of 1.2 billion parameters from scratch, on 26 billion tokens: about 20 for each parameter.
task: {target: lm, params: {tokenizer: meta-llama/Llama-3.2-1B}}
model:
  target: "hf:llama"
  params:
    vocab_size: 128256
    hidden_size: 2048
    intermediate_size: 8192
    num_hidden_layers: 16
    num_attention_heads: 32
    num_key_value_heads: 8
    max_position_embeddings: 8192
    rope_theta: 500000.0
    rms_norm_eps: 1e-5
    tie_word_embeddings: true
dataloader:
  train: {target: text, params: {files: data/train, length: 2048}}
  val: {target: text, params: {files: data/val, length: 2048}}
  global_batch_size: 512
solver:
  max_iterations: 25000
  eval_iterations: 1000
  clip_grad_norm: 1
  optimizer:
    target: adamw
    params: {lr: 6e-4, betas: [0.9, 0.95], weight_decay: 0.1}
    rules: [{max_ndim: 1, weight_decay: 0}]
  scheduler: {target: cosine, params: {warmup_iterations: 2000}}
