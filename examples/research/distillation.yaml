pretrained_model_name_or_path: mini
output_dir: runs/distillation
max_train_steps: 300
lora: {rank: 16, alpha: 16, target_modules: [attn, ff, proj_in, proj_out]}
adapters:
  critic: {rank: 16, alpha: 16, target_modules: [attn, ff, proj_in, proj_out], helper: true}
optimizer: {learning_rate: 2.0e-4, adam_beta2: 0.99, lr_scheduler: cosine}
trainers:
  - &student
    trainer_name: examples.research.distillation:Student
    dataset_name: scenes/
    resolution: 64
    num_frames: 22
    steps: 4
    noise: {range: [0.02, 0.7]}
    training_step_interval: 2
    validation_prompts: [a red square bounces sideways with a low tone, a cyan triangle bounces vertically with a high tone]
    validation_num_inference_steps: 5  # the final zero counts
    health_samples: 0
  - <<: *student
    trainer_name: examples.research.distillation:Critic
    training_step_offset: 1
    train_batch_size: 2
    attn_config: {adapters: [critic]}
    optimizer: {learning_rate: 1.0e-3, adam_beta2: 0.99}
    validation_prompts: []
