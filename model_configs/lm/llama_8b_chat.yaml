# Fine-tune all of Llama 3.1 8B. The hub gives it out after `hf auth login` and accepting its licence.
base: smollm2_135m_chat.yaml
model: {target: "hf:meta-llama/Llama-3.1-8B-Instruct"}
dataloader:
  train: {params: {min_length: 4096}}
  val: {params: {min_length: 4096}}
  global_batch_size: 32
solver:
  optimizer: {params: {lr: 1e-5}}
