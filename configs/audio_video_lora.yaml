# A LoRA on picture and sound, for the released model.
#   h3core train --config run.yaml max_train_steps=500  (you can override any key like this)
pretrained_model_name_or_path: MiniMaxAI/MiniMax-H3
output_dir: runs/audio-video-lora
max_train_steps: 1500
checkpointing_steps: 250  # checkpoints and validations each save a LoRA in loras/; report.html names the best
report_to: [tensorboard]
comfyui_dtype: bf16
lora: {rank: 32, alpha: 32}
optimizer: {learning_rate: 1.0e-4}
trainers:
  - trainer_name: audio_video
    data:
      dataset_name: clips/  # clips and stills, each with a .txt caption; `h3core check` shows what will be trained
      resolution: [480, 832]  # each clip is scaled to this area, and keeps its own aspect ratio
      num_frames: 124  # 5.2 s; a shorter clip takes the longest 17n + 5 that fits
    preservation:
      share: 0.375  # keeps the base model's results for other prompts; tested only on the miniature
    guidance_loss:
      scale: 3  # users report that H3 needs a guidance loss. Lower it if samples look exaggerated
    validation:
      interval: 250
      prompts:
        - |-
          integrated_multimodal_description: [Shot 1] Live-action, a woman in a kitchen turns to the camera. She (S1) says: <d>[English] Dinner is ready.</d>

          overall_soundscape: A pan sizzles.

          non_diegetic_music: N/A
    attn_config:
      attention: {type: dense}
      mlp: {type: chunked, chunk_size: 1024}
