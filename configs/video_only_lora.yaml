# A LoRA for a motion or an effect. The model is given the clips' sound, or silence, but it gets no loss.
pretrained_model_name_or_path: MiniMaxAI/MiniMax-H3
output_dir: runs/video-only-lora
max_train_steps: 1500
comfyui_dtype: bf16
lora: {rank: 32, alpha: 32}
optimizer: {learning_rate: 1.0e-4}
trainers:
  - trainer_name: video_only
    data:
      dataset_name: clips/
      trigger_word: p4perc0t  # put in front of each caption that lacks it
      resolution: [480, 832]
      num_frames: 73
      long_clips: windows  # use all of a long clip, not only its start
    preservation:
      share: 0.375  # keeps the base model's results for other prompts; tested only on the miniature
    guidance_loss:
      scale: 3  # users report that H3 needs a guidance loss. Lower it if samples look exaggerated
    validation:
      num_frames: 124
      prompts:
        # Picture and sound share the adapted weights, so listen to these too.
        - p4perc0t, a fox trots through snow. The snow crunches.
    attn_config:
      mlp: {type: chunked, chunk_size: 1024}
