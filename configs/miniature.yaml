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
      num_inference_steps: 10
      prompts:  # the miniature cannot read the built-in list. Blue, yellow and triangles are left out, for tests
        - a red circle bounces sideways with a low tone
        - a red square bounces sideways with a middle tone
        - a green circle bounces vertically with a high tone
        - a green square bounces vertically with a low tone
        - a cyan circle bounces sideways with a middle tone
        - a cyan square bounces sideways with a high tone
        - a white circle bounces vertically with a low tone
        - a white square bounces vertically with a middle tone
        - a red circle bounces vertically with a middle tone
        - a red square bounces vertically with a high tone
        - a green circle bounces sideways with a low tone
        - a green square bounces sideways with a middle tone
        - a cyan circle bounces vertically with a high tone
        - a cyan square bounces vertically with a low tone
        - a white circle bounces sideways with a middle tone
        - a white square bounces sideways with a high tone
        - a red circle bounces sideways with a high tone
        - a red square bounces sideways with a low tone
        - a green circle bounces vertically with a middle tone
        - a green square bounces vertically with a high tone
        - a cyan circle bounces sideways with a low tone
        - a cyan square bounces sideways with a middle tone
        - a white circle bounces vertically with a high tone
        - a white square bounces vertically with a low tone
    validation:
      interval: 200
      prompts:
        - a zorb bounces sideways
        - a blue triangle bounces vertically with a low tone  # unlike any prompt above, and should stay as it is
