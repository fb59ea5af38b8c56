pretrained_model_name_or_path: mini
output_dir: runs/controlnet
max_train_steps: 600
lora: {rank: 4}
optimizer: {learning_rate: 3.0e-3, adam_beta2: 0.99, lr_scheduler: cosine, lr_warmup_steps: 10}
trainers:
  - trainer_name: examples.research.controlnet:ControlNet
    data: {dataset_name: paths/target/, guide_dir: paths/source/, resolution: 64, num_frames: 22, holdout_fraction: 0.1}
    guidance_loss: {scale: 1}
    validation: {held_out: 3, interval: 600, num_inference_steps: 16}
    health: {samples: 0}
