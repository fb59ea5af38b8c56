# A LoRA that turns one video into another, from pairs of clips, on a 24 GB card.
# `h3core init pairs/ --recipe edit_lora` finds pairs/source/ and pairs/target/. The model sees each source as a guide,
# which doubles the rows of a sample. With ComfyUI's pruned int8 file as `transformer_path` it fits 32 GB of RAM.
pretrained_model_name_or_path: MiniMaxAI/MiniMax-H3
output_dir: runs/edit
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
      dataset_name: pairs/target/
      guide_dir: pairs/source/  # source/a.mp4 belongs to target/a.mp4, and must have the same length and shape
      guide_dropout: 0.05  # so that the model still works without a guide
      default_caption: "The same video, edited."  # for clips without a .txt file. Say what your edit does
      resolution: [480, 832]
      num_frames: 73
      holdout_fraction: 0.1
    guidance_loss:
      scale: 3  # users report that H3 needs a guidance loss. Lower it if samples look exaggerated
    validation:
      interval: 500
      num_inference_steps: 20
      held_out: 2  # pairs that are never trained on, each shown as source, result and target
    attn_config:
      attention: {type: dense, backend: auto}
      mlp: {type: chunked, chunk_size: 1024}
