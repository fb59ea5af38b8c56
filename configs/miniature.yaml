# A LoRA for the miniature H3, on the CPU in about two minutes: the place to try a setting or a trainer.
pretrained_model_name_or_path: mini
output_dir: runs/miniature
max_train_steps: 600
checkpointing_steps: 200
comfyui_dtype: bf16
lora:
  rank: 32
  target_modules: [attn, ff, proj_in, proj_out, context_embedder]  # a model this small needs its projections too
optimizer: {learning_rate: 4.0e-3, weight_decay: 0.5, adam_beta2: 0.99, lr_scheduler: cosine, lr_warmup_steps: 10}
trainers:
  - trainer_name: audio_video
    data:
      dataset_name: clips/  # python -c "from h3core.mini import draw_clips; draw_clips('clips')"
      resolution: 64
      num_frames: 22
    guidance_loss:
      scale: 2.5
      min_level: 0.15  # saves the time that the longer prompts below cost
    preservation:
      weight: 4  # the recipes for the released model have the default, 2
      targets: stored
      num_inference_steps: 14
      prompts:  # the miniature cannot read the built-in list. Blue, yellow and squares are left out, to test with
        - a red circle bounces sideways with a low tone
        - a red triangle bounces sideways with a middle tone
        - a green circle bounces vertically with a high tone
        - a green triangle bounces vertically with a low tone
        - a cyan circle bounces sideways with a middle tone
        - a cyan triangle bounces sideways with a high tone
        - a white circle bounces vertically with a low tone
        - a white triangle bounces vertically with a middle tone
        - a red circle bounces vertically with a middle tone
        - a red triangle bounces vertically with a high tone
        - a green circle bounces sideways with a low tone
        - a green triangle bounces sideways with a middle tone
        - a cyan circle bounces vertically with a high tone
        - a cyan triangle bounces vertically with a low tone
        - a white circle bounces sideways with a middle tone
        - a white triangle bounces sideways with a high tone
    validation:
      interval: 200
      prompts:
        - a zorb bounces sideways
        - a blue square bounces vertically with a low tone  # unlike any prompt above, and should stay as it is
