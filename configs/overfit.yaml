# FastVideo's overfit run: a full fine-tune on one clip. If the sample does not come to match the target, the setup
# is wrong. Weights, gradients and AdamW's state take 16 bytes a parameter, about 500 GiB for the released model,
# and each process holds all of it. On one GPU, add `lora.rank=32 optimizer.learning_rate=1e-4`.
pretrained_model_name_or_path: MiniMaxAI/MiniMax-H3
output_dir: runs/overfit
max_train_steps: 400
checkpointing_steps: 400
lora: null
optimizer:
  learning_rate: 5.0e-5
  lr_scheduler: constant
  weight_decay: 0.0
  max_grad_norm: 1.0
trainers:
  - trainer_name: overfit
    dataset_name: clips/  # footage, or a folder of FastVideo's Parquet
    file_name: null  # which sample, where there are several
    manifest_path: null  # a videos2caption.json that a Parquet row's caption must agree with
    resolution: [768, 1344]
    aspect_buckets: false
    num_frames: 124
    validation_interval: 100
    attn_config:
      mlp: {type: chunked, chunk_size: 1024}
