pretrained_model_name_or_path: mini
output_dir: runs/nft
max_train_steps: 40
lora: {rank: 16, alpha: 16, target_modules: [attn, ff, proj_in, proj_out]}
optimizer: {learning_rate: 5.0e-4, adam_beta2: 0.99}
trainers:
  - trainer_name: examples.research.nft:DiffusionNFT
    reward: examples.research.rewards:red_shape
    data: {dataset_name: prompts.txt, media: prompts, resolution: 64, num_frames: 22}
    validation: {prompts: [a shape bounces sideways with a low tone], num_inference_steps: 16}
    health: {samples: 0}
