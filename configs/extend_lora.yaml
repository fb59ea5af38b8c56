# A LoRA that continues a clip from its last frames and their sound, on a 24 GB card.
# It needs only ordinary captioned clips. With ComfyUI's pruned int8 file as `transformer_path` it fits 32 GB of RAM.
pretrained_model_name_or_path: MiniMaxAI/MiniMax-H3
output_dir: runs/extend
max_train_steps: 2000
checkpointing_steps: 250
comfyui_dtype: bf16
lora: {rank: 32, alpha: 32}
optimizer: {learning_rate: 1.0e-4, lr_warmup_steps: 50}
memory:
  int8_products: auto  # with an int8 file, also rounds activations and gradients if that is faster on this card
trainers:
  - trainer_name: audio_video
    data:
      dataset_name: clips/
      resolution: [480, 832]
      num_frames: 124
      holdout_fraction: 0.1
    given:
      start: 0.9  # the other samples are trained whole, so that the model can still start from nothing
      frames: [5, 22, 39]  # how many frames are given. Use one of these lengths when you extend a clip
    guidance_loss:
      scale: 3  # users report that H3 needs a guidance loss. Lower it if samples look exaggerated
    validation:
      interval: 500
      num_inference_steps: 20
      held_out: 2  # clips that are never trained on, each shown as its given start, the result and the real clip
    attn_config:
      attention: {type: dense, backend: auto}
      mlp: {type: chunked, chunk_size: 1024}
