# A character and their voice, from speaking clips and photos, on a 16 GB card.
# These cards are slower, so it trains smaller pictures and fewer blocks than character_24gb.
# It needs ComfyUI's pruned int8 file as `transformer_path` and 32 GB of RAM, or more RAM without that file.
# `h3core plan --config run.yaml` shows how long it takes, and `h3core init --hours` makes it shorter.
#
# Caption what prompts should be able to change (place, clothes, light, other sounds). Leave face and voice to the
# trigger word. Put what is said in <d> tags, word for word, after its language. clips/market.txt might read:
#   integrated_multimodal_description: [Shot 1] Live-action, [trigger] in a green raincoat stands at a market stall,
#   filmed from the chest up on a grey morning. She (S1) says: <d>[English] These are the first plums of the year.</d>
#
#   overall_soundscape: A crowd murmurs behind her.
#
#   non_diegetic_music: N/A
pretrained_model_name_or_path: MiniMaxAI/MiniMax-H3
output_dir: runs/character
max_train_steps: 2000
checkpointing_steps: 250
comfyui_dtype: bf16
lora: {rank: 16, alpha: 16, blocks: [20, 49]}  # users of H3 report that the late blocks are enough for a character
optimizer: {learning_rate: 1.0e-4, lr_warmup_steps: 50}
memory:
  int8_products: auto  # with an int8 file, also rounds activations and gradients if that is faster on this card
trainers:
  - trainer_name: audio_video
    name: speech
    data:
      dataset_name: clips/  # only this person speaking; sound files without a picture teach the voice alone
      trigger_word: m4ren
      resolution: [384, 672]
      num_frames: 73  # 3 s. A caption must contain only the words that are spoken in that time
      pad_sound: true  # short sound files get silence at their end, instead of losing their last words
      holdout_fraction: 0.1  # so that the health report can show overfitting
    preservation:
      share: 0.375  # keeps the base model's results for other prompts; tested only on the miniature
      class_word: a person  # replaces the trigger word in preserved captions. "a woman" or "a dog" is better
      builtin_prompts: true
      targets: stored  # trains on the steps of the base's own sampling, which saves a pass
      resolution: [256, 448]  # these clips teach nothing new, so they are small and short
      num_frames: 22
    guidance_loss:
      scale: 3  # users report that H3 needs a guidance loss. Lower it if samples look exaggerated
    likeness_model: facebook/dinov2-small  # scores the samples, so that the report can name the best step
    validation:
      interval: 500
      num_inference_steps: 20
      prompts:
        - |-
          integrated_multimodal_description: [Shot 1] Live-action, m4ren sits on a train and (S1) says: <d>[English] We are nearly there.</d>

          overall_soundscape: The wheels clatter.

          non_diegetic_music: N/A
        - |-  # this man should not start to look like your character
          integrated_multimodal_description: [Shot 1] Live-action, an old man mends a net in a harbour. He (S1) says: <d>[English] Storm is coming.</d>

          overall_soundscape: Gulls cry.

          non_diegetic_music: N/A
    attn_config:
      attention: {type: dense, backend: auto}
      mlp: {type: chunked, chunk_size: 1024}
  - trainer_name: video_only
    name: photos
    data:
      dataset_name: photos/
      trigger_word: m4ren
      resolution: 512
      num_frames: 1
    audio_anchor_weight: 1.0  # photos are silent, and must not change the sound
    preservation:
      share: 0.375
      class_word: a person
      builtin_prompts: true
      targets: stored
    guidance_loss:
      scale: 3
    validation:
      interval: 500
    attn_config:
      attention: {type: dense, backend: auto}
      mlp: {type: chunked, chunk_size: 1024}
