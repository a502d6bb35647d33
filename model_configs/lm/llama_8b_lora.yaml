# Adapters on every linear layer of Llama 3.1 8B.
base: llama_8b_chat.yaml
task: {params: {lora: {r: 16, lora_alpha: 32}}}
solver:
  optimizer: {params: {lr: 2e-4}}
