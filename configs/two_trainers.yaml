# Two trainers on one LoRA: speaking clips at every step, and sharper stills at every second one.
# In a step where both run, their gradients are added before the single optimizer step.
pretrained_model_name_or_path: MiniMaxAI/MiniMax-H3
output_dir: runs/two-trainers
max_train_steps: 2000
comfyui_dtype: bf16
lora: {rank: 32, alpha: 32}
optimizer: {learning_rate: 1.0e-4, lr_warmup_steps: 50}
trainers:
  - trainer_name: audio_video
    name: speech
    data:
      dataset_name: clips/
      resolution: [480, 832]
      num_frames: 124
    preservation:
      share: 0.375  # keeps the base model's results for other prompts; tested only on the miniature
    guidance_loss:
      scale: 3  # users report that H3 needs a guidance loss. Lower it if samples look exaggerated
    validation:
      prompts:
        - |-
          integrated_multimodal_description: [Shot 1] Live-action, a man stands on a pier. He (S1) says: <d>[English] The ferry is late again.</d>

          overall_soundscape: Wind gusts over the water.

          non_diegetic_music: N/A
    attn_config:
      mlp: {type: chunked, chunk_size: 1024}
  - trainer_name: video_only
    name: photos
    data:
      dataset_name: photos/
      resolution: 1024
      num_frames: 1
    train_batch_size: 2
    training_step_interval: 2
    loss_weight: 0.5
    preservation:
      share: 0.375
    guidance_loss:
      scale: 3
    attn_config:
      mlp: {type: plain}  # a still has few rows, so it needs no chunks
