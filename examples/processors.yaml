pretrained_model_name_or_path: mini
output_dir: runs/processors
max_train_steps: 50
optimizer: {learning_rate: 1.0e-3}
trainers:
  - trainer_name: audio_video
    dataset_name: clips/
    resolution: 64
    num_frames: 22
    validation_prompts: [a zorb bounces sideways]
    attn_config:
      attention: {type: "examples.processors:GatedAttention", start: 1.0}
      mlp: {type: "examples.processors:TwoHalvesMLP"}
