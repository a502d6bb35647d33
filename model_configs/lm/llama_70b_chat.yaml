# Fine-tune all of Llama 3.3 70B, whose weights, gradients and moments take 1.1 TB.
base: llama_8b_chat.yaml
model: {target: "hf:meta-llama/Llama-3.3-70B-Instruct"}
dataloader: {global_batch_size: 64}
solver:
  optimizer: {params: {lr: 5e-6}}
