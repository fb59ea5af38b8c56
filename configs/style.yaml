# A visual style under a trigger word, from clips and stills. Prompts without the word, and the sound, stay as they are.
#
# Vary the subjects widely. Caption what each file shows, but never its style: the trigger word stands for that.
pretrained_model_name_or_path: MiniMaxAI/MiniMax-H3
output_dir: runs/style
max_train_steps: 2000
checkpointing_steps: 250
comfyui_dtype: bf16
lora: {rank: 32, alpha: 32}
optimizer: {learning_rate: 1.0e-4, lr_warmup_steps: 50}
trainers:
  - trainer_name: video_only
    data:
      dataset_name: clips/
      trigger_word: p4perc0t
      resolution: [480, 832]
      num_frames: 73
      long_clips: windows
      max_windows: 4  # so that one long clip does not become the style
      holdout_fraction: 0.1  # a style must carry over to subjects that were not trained
    audio_anchor_weight: 1.0
    preservation:
      share: 0.375  # keeps the base model's results for other prompts; tested only on the miniature
    guidance_loss:
      scale: 3  # users report that H3 needs a guidance loss. Lower it if samples look exaggerated
    validation:
      interval: 500
      num_inference_steps: 20
      num_frames: 124
      prompts:
        - |-
          integrated_multimodal_description: [Shot 1] p4perc0t, a fox trots through a snowy forest.

          overall_soundscape: The snow crunches.

          non_diegetic_music: N/A
        - |-  # this should keep its ordinary look
          integrated_multimodal_description: [Shot 1] Live-action, a fox trots through a snowy forest.

          overall_soundscape: The snow crunches.

          non_diegetic_music: N/A
    attn_config:
      attention: {type: dense, backend: auto}
      mlp: {type: chunked, chunk_size: 1024}
