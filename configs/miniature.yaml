# A LoRA for the miniature H3, on the CPU in about a minute: the place to try a setting or a trainer.
pretrained_model_name_or_path: mini
output_dir: runs/miniature
max_train_steps: 300
checkpointing_steps: 100
lora: {rank: 32, target_modules: [attn, ff, proj_in, proj_out]}  # so small a model needs its projections too
optimizer: {learning_rate: 2.0e-3, adam_beta2: 0.99, lr_scheduler: cosine, lr_warmup_steps: 10}
trainers:
  - trainer_name: audio_video
    dataset_name: clips/  # python -c "from h3core.mini import draw_clips; draw_clips('clips')"
    resolution: 64
    num_frames: 22
    validation_interval: 100
    validation_prompts:
      - a zorb bounces sideways
      - a blue square bounces vertically with a low tone  # shows how far the concept takes over
