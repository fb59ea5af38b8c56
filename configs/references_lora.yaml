# A LoRA for ref2va, on transformer_ref: each clip comes with pictures, videos or voices to follow.
pretrained_model_name_or_path: MiniMaxAI/MiniMax-H3
output_dir: runs/references-lora
max_train_steps: 1000
comfyui_dtype: bf16
lora: {rank: 32, alpha: 32}
optimizer: {learning_rate: 1.0e-4}
trainers:
  - trainer_name: audio_video
    data:
      dataset_name: clips/
      task: ref2va
      reference_dirs: [faces/, voices/]  # faces/a.png and voices/a.wav belong to clips/a.mp4, in that order
      reference_sizes: comfyui  # shrinks a picture to the clip's area, never enlarges. Remove this for diffusers
      resolution: [480, 832]
      num_frames: 124
    validation:
      prompts:
        # The reference task has fields of its own: see skills/h3-prompt-writing in github.com/MiniMax-AI/MiniMax-H3.
        - prompt: "The person in <Picture 1> waves. She (S1) says in the voice of <Audio 1>: <d>[English] Over here.</d>"
          references: [face.png, voice.wav]
    attn_config:
      mlp: {type: chunked, chunk_size: 1024}
