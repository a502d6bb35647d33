# A Llama of 70 billion parameters from scratch, on 1.5 trillion tokens. Planning it needs no download.
base: llama_1b_pretrain.yaml
model:
  params:
    hidden_size: 8192
    intermediate_size: 28672
    num_hidden_layers: 80
    num_attention_heads: 64
    tie_word_embeddings: false
dataloader:
  train: {params: {length: 8192}}
  val: {params: {length: 8192}}
  global_batch_size: 1024
solver:
  max_iterations: 180000
  optimizer: {params: {lr: 1.5e-4}}
