"""Describe a shot's picture, with a vision-language model."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import transformers
from PIL import Image

from h3core.errors import ConfigError
from h3core.weights import side_models

FLAG = "--describe-model"
IMAGES, LONGEST_SIDE, MOST_TOKENS = 3, 512, 120
OPENINGS = {True: "Describe this picture", False: "These are frames of one video shot, in order. Describe the shot"}
REQUEST = (
    " in two or three plain English sentences: the framing, the main subject and what it does, the place, the light "
    "and any camera movement. Say only what can be seen, and nothing of sound or of frames. Nobody needs to be "
    "identified. Answer with the description alone."
)
OF_THE_SUBJECT = (
    ' Write "{trigger}" for the main subject, in place of words such as "a woman" or "a man", and for nobody else. '
    "Describe the clothes and the actions of {trigger}, but never face, hair, eye colour, skin, age or build."
)


class Describer:
    def __init__(self, name: str) -> None:
        model_class = transformers.AutoModelForImageTextToText
        self.model, self.processor = side_models.load(name, FLAG, model_class, torch.bfloat16)
        if not getattr(self.processor, "chat_template", None):
            raise ConfigError(FLAG, f"{name} has no chat template. Give an instruction-tuned model.")
        if hasattr(self.processor.image_processor, "do_image_splitting"):
            self.processor.image_processor.do_image_splitting = False  # it would enlarge each frame into 17 tiles

    @torch.no_grad()
    def describe(self, images: Sequence[Image.Image], trigger: str | None) -> str:
        request = OPENINGS[len(images) == 1] + REQUEST + (OF_THE_SUBJECT.format(trigger=trigger) if trigger else "")
        content = [*({"type": "image", "image": image} for image in images), {"type": "text", "text": request}]
        inputs = self.processor.apply_chat_template(
            [{"role": "user", "content": content}],
            add_generation_prompt=True,
            tokenize=True,
            enable_thinking=False,  # for the templates that know it
            return_dict=True,
            return_tensors="pt",
        ).to(self.model.device, dtype=self.model.dtype)
        tokens = self.model.generate(**inputs, max_new_tokens=MOST_TOKENS, do_sample=False, repetition_penalty=1.05)
        return str(self.processor.decode(tokens[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))
