# A LoRA on picture and sound, for about 0.4 of the usual work. Each commented line gives up something for speed.
# If fine detail comes out soft, remove `routing` first. docs/benchmarks.md has the measured cost of each line.
pretrained_model_name_or_path: MiniMaxAI/MiniMax-H3
output_dir: runs/fast
max_train_steps: 1500
checkpointing_steps: 250
comfyui_dtype: bf16
lora:
  rank: 32
  blocks: [20, 49]  # no backward pass through the earlier blocks; it learns a little more slowly
optimizer: {learning_rate: 1.0e-4}
memory:
  # Rounds activations and gradients, if that is measured to be faster here. It needs int8 weights: ComfyUI's int8
  # file as `transformer_path`, or else `quantize: int8_convrot` here.
  int8_products: auto
trainers:
  - trainer_name: audio_video
    data:
      dataset_name: clips/
      resolution: [480, 832]
      num_frames: 124
    preservation:
      share: 0.375  # keeps the base model's results for other prompts; tested only on the miniature
    guidance_loss:
      scale: 3  # users report that H3 needs a guidance loss. Lower it if samples look exaggerated
    validation:
      interval: 500
      num_inference_steps: 20
      prompts:
        - |-
          integrated_multimodal_description: [Shot 1] Live-action, a woman in a kitchen turns to the camera. She (S1) says: <d>[English] Dinner is ready.</d>

          overall_soundscape: A pan sizzles.

          non_diegetic_music: N/A
    attn_config:
      attention: {type: dense, backend: auto}
      mlp: {type: chunked, chunk_size: 1024}
      routing: {type: random, share: 0.5, blocks: [2, 46]}  # half the work, and softer detail
