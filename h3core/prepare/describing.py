"""Describe a shot's picture, with a vision-language model."""

from __future__ import annotations

import re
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
    " in two or three plain sentences: the framing, the main subject and what it does, the place, the light and any "
    "camera movement. Say only what can be seen, and nothing of sound or of frames."
)
OF_THE_SUBJECT = (
    " Call the main subject {trigger}. Describe their clothes and what they do, "
    "but never their face, hair, eyes, skin, age, build or voice."
)

# Models follow the request only mostly, so their answers are corrected.
PREAMBLE = re.compile(
    r"^(in )?(the|this|these) (image|picture|photo|video|shot|frame|scene|clip)s?"
    r"( (shows?|depicts?|features?|captures?|is of|is)|,)? (we (can )?see |there (is|are) )?",
    re.IGNORECASE,
)
PERSON = r"(man|woman|person|boy|girl|child|lady|guy|individual|male|female|subject|speaker|character|figure)"
NOT_LINKING = r"(?!(of|with|and|in|on|at|a|an|the|is|to)\b)"
SOMEONE = re.compile(rf"\b(an?|the|one) ({NOT_LINKING}[\w-]+,? ){{0,4}}(?P<noun>{PERSON})\b", re.IGNORECASE)
FEATURE = (
    r"(hair|haired|hairstyle|ponytail|braids?|bangs|bald|beard|bearded|m[ou]+stache|goatee|stubble|eyes|eyebrows|nose|"
    r"lips|cheekbones|jaw|jawline|skin|complexion|freckles|wrinkles|facial features|voice|accent|years old|"
    r"(round|oval|square|thin|narrow|long) face)"
)
ONE_FEATURE = rf"(an? )?({NOT_LINKING}[\w-]+,? ){{0,4}}{FEATURE}\b"
WITH_FEATURES = re.compile(rf",? (with|who has) {ONE_FEATURE}((,|,? and) {ONE_FEATURE})*,?", re.IGNORECASE)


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
            return_dict=True,
            return_tensors="pt",
        ).to(self.model.device, dtype=self.model.dtype)
        tokens = self.model.generate(**inputs, max_new_tokens=MOST_TOKENS, do_sample=False, repetition_penalty=1.05)
        return str(self.processor.decode(tokens[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))


def tidy(answer: str, trigger: str | None) -> str:
    """Keep the answer's whole sentences. With `trigger`, that word names the subject, whose looks are left out."""
    text = PREAMBLE.sub("", " ".join(re.sub(r"[*#<>\[\]]", "", answer).split()))
    sentences = list(dict.fromkeys(re.split(r"(?<=[.!?]) ", text)))
    if len(sentences) > 1 and not sentences[-1].endswith((".", "!", "?")):  # cut off by MOST_TOKENS
        sentences.pop()
    if trigger:
        sentences = [WITH_FEATURES.sub("", sentence) for sentence in with_subject(sentences, trigger)]
        sentences = [sentence for sentence in sentences if not re.search(rf"\b{FEATURE}\b", sentence, re.IGNORECASE)]
    return " ".join(sentences)


def with_subject(sentences: list[str], trigger: str) -> list[str]:
    """Put `trigger` for the first person mentioned and for later mentions of them, unless the model has used it."""
    text = re.sub(rf"\b(?i:an?|the) (?={re.escape(trigger)})", "", "\n".join(sentences))
    first = SOMEONE.search(text)
    if first is None or trigger in text[: first.start()]:
        return text.split("\n")

    def name(match: re.Match[str]) -> str:
        is_same = match["noun"].lower() == first["noun"].lower() and match[0].lower().startswith("the ")
        return trigger if match.start() == first.start() or is_same else match[0]

    text = SOMEONE.sub(name, text)
    return re.sub(rf"({re.escape(trigger)}),? (named |called )?\1\b", r"\1", text).split("\n")
