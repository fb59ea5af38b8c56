# Edit one clip, as in Tune-A-Video: learn it in the queries, invert it, and sample it under new prompts.
pretrained_model_name_or_path: MiniMaxAI/MiniMax-H3
output_dir: runs/one-shot-edit
max_train_steps: 300
checkpointing_steps: 100
comfyui_dtype: bf16
lora: {rank: 64, target_modules: [.to_q]}  # or `lora: null` with `trainable_modules: [.to_q]`, for 32 GiB more
optimizer: {learning_rate: 1.0e-4}
trainers:
  - trainer_name: overfit
    data:
      dataset_name: clip.mp4  # clip.txt says what it shows
      resolution: [480, 832]
      num_frames: 73
    guidance_loss:
      scale: 3  # the edit must still follow its prompt
    validation:
      interval: 300  # an inversion takes as long as many steps
      prompts:
        - prompt: A panda skis down a slope. Snow hisses.
          edit: clip.mp4
          strength: 0.8  # a higher value changes the clip more
    attn_config:
      attention: {type: frames, frames: [first, -1], window: 0}  # each frame sees the first, the previous and itself
      mlp: {type: chunked, chunk_size: 1024}
