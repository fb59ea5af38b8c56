# A LoRA for image-to-video: fl2va, with keyframes taken from the clips and mixed with t2va.
pretrained_model_name_or_path: MiniMaxAI/MiniMax-H3
output_dir: runs/keyframes-lora
max_train_steps: 1500
comfyui_dtype: bf16
lora: {rank: 32, alpha: 32}
optimizer: {learning_rate: 1.0e-4}
trainers:
  - trainer_name: audio_video
    data:
      dataset_name: clips/
      task: fl2va
      keyframes: {first: 0.5, last: 0.1, both: 0.2}  # the other 0.2 of the samples get no keyframe (t2va)
      resolution: [480, 832]
      num_frames: 124
    preservation:
      share: 0.375  # keeps the base model's results for other prompts; tested only on the miniature
    guidance_loss:
      scale: 3  # users report that H3 needs a guidance loss. Lower it if samples look exaggerated
    validation:
      prompts:
        - prompt: The camera pulls back from the lighthouse. Waves crash.
          first_frame: start.png
    attn_config:
      mlp: {type: chunked, chunk_size: 1024}
