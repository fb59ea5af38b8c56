pretrained_model_name_or_path: mini
output_dir: runs/fatezero
max_train_steps: 20
lora: {rank: 4, target_modules: [to_q]}
optimizer: {learning_rate: 1.0e-3}
trainers:
  - trainer_name: examples.research.fatezero:FateZero
    dataset_name: scenes/
    max_train_samples: 1
    resolution: 64
    num_frames: 22
    validation_attn_config:
      attention: {type: "examples.research.fatezero:RememberedAttention", share: 0.5}
    validation_prompts:
      - {prompt: a blue square bounces sideways with a low tone, edit: scenes/00.mp4, strength: 1, inversion_passes: 1}
    validation_num_inference_steps: 16
    health_samples: 0
