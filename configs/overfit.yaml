# FastVideo's overfit run: a full fine-tune on one clip, to test that a setup works.
# If the sample does not end up matching the clip, the setup is wrong. The released model's weights and training
# state take 555 GiB, so on 64 GPUs add `parallel.shard=64 parallel.sequence=8` (examples/launch/slurm.sh). On one
# GPU, add `lora.rank=32 optimizer.learning_rate=1e-4`.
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
    data:
      dataset_name: clips/  # footage, or a folder of FastVideo's Parquet
      resolution: [768, 1344]
      aspect_buckets: false
      num_frames: 124
    file_name: null  # the sample to train on, if there are several
    manifest_path: null  # a videos2caption.json that a Parquet row's caption must agree with
    validation:
      interval: 100
    attn_config:
      mlp: {type: chunked, chunk_size: 1024}
