pretrained_model_name_or_path: mini
output_dir: runs/slider
max_train_steps: 60
lora: {rank: 16, alpha: 16}
optimizer: {learning_rate: 2.0e-3, lr_scheduler: cosine}
trainers:
  - trainer_name: examples.research.slider:Slider
    dataset_name: pairs/
    resolution: 64
    num_frames: 22
    positive: a red circle bounces sideways with a low tone
    negative: a blue circle bounces sideways with a low tone
    reach: 0.5
    validation_prompts: [a shape bounces vertically with a high tone]
    validation_num_inference_steps: 16
    health_samples: 0
