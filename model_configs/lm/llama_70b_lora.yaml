# Adapters on every linear layer of Llama 3.3 70B.
base: llama_8b_lora.yaml
model: {target: "hf:meta-llama/Llama-3.3-70B-Instruct"}
solver:
  optimizer: {params: {lr: 1e-4}}
