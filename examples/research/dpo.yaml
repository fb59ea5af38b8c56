pretrained_model_name_or_path: mini
output_dir: runs/dpo
max_train_steps: 60
lora: {rank: 16, alpha: 16}
optimizer: {learning_rate: 2.0e-4, lr_scheduler: cosine}
trainers:
  - trainer_name: examples.research.dpo:FlowDPO
    dataset_name: pairs/
    resolution: 64
    num_frames: 22
    beta: 20
    validation_prompts: [a shape bounces sideways with a low tone]
    validation_seeds: [0, 1, 2, 3]
    validation_num_inference_steps: 16
    health_samples: 0
