pretrained_model_name_or_path: mini
output_dir: runs/from-scratch
max_train_steps: 50
optimizer: {learning_rate: 1.0e-3}
trainers:
  - trainer_name: examples.from_scratch:PlainFlowTrainer
    dataset_name: clips/
    resolution: 64
    num_frames: 22
    validation_prompts: [a zorb bounces sideways]
