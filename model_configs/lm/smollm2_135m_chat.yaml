# Fine-tune SmolLM2-135M-Instruct on your own chats. The other fine-tuning recipes build on this one.
# Its template prints neither tool calls nor reasoning: for such chats add task.params.chat_template=chatml.
task: {target: lm}
model: {target: "hf:HuggingFaceTB/SmolLM2-135M-Instruct"}
dataloader:
  train: {target: text, params: {files: data/train.jsonl, min_length: 2048}}
  val: {target: text, params: {files: data/val.jsonl, min_length: 2048}}
  global_batch_size: 8
solver:
  max_epochs: 2
  clip_grad_norm: 1
  optimizer:
    target: adamw
    params: {lr: 1e-4, weight_decay: 0}
  scheduler: {target: cosine, params: {warmup_epochs: 0.1}}
