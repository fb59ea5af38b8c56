"""Hear a clip's words and their language, with Whisper."""

from __future__ import annotations

import re
import zlib
from collections import Counter, defaultdict
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from transformers.models.whisper.tokenization_whisper import LANGUAGES, TO_LANGUAGE_CODE

from h3core.errors import ConfigError, suggest
from h3core.prepare.footage import RATE
from h3core.weights import side_models

FLAG = "--speech-model"
SURE_OF_LANGUAGE = 0.8
NO_SPEECH = 0.6  # Whisper's own limits for its probability of no speech, and for how well a loop compresses
LOOPING = 2.4
TOKENS_PER_SECOND = 16
ANNOTATION = re.compile(r"\[[^\]]*\]|\([^)]*\)|\*[^*]*\*|[♪♫<>]")  # such as [Music]


class Heard(NamedTuple):
    words: str = ""
    language: str = ""  # its English name


def language_code(language: str) -> str:
    """Return Whisper's code for a language, given that code or the English name."""
    code: str = TO_LANGUAGE_CODE.get(language.lower(), language.lower())
    if code not in LANGUAGES:
        hint = suggest(language.lower(), TO_LANGUAGE_CODE)
        raise ConfigError("--language", f"Whisper does not know the language {language!r}. {hint}")
    return code


def language_name(language: str) -> str:
    """Return a language's name as it is written in a caption."""
    return str(LANGUAGES[language_code(language)]).title()


def spoken_words(text: str) -> str:
    """Remove Whisper's notes on other sounds. Return an empty text if Whisper was stuck in a loop."""
    words = " ".join(ANNOTATION.sub(" ", text).split())
    is_loop = len(words.encode()) > LOOPING * len(zlib.compress(words.encode()))
    return words if re.search(r"\w", words) and not is_loop else ""


def most_tokens(sound: np.ndarray) -> int:
    return 16 + round(TOKENS_PER_SECOND * len(sound) / RATE)


class Listener:
    def __init__(self, name: str, language: str | None) -> None:
        self.model, self.processor = side_models.load(name, FLAG, transformers.AutoModelForSpeechSeq2Seq, torch.float16)
        if self.model.config.model_type != "whisper":
            raise ConfigError(FLAG, f"{name} is not a Whisper model.")
        self.is_multilingual = getattr(self.model.generation_config, "is_multilingual", False)
        self.language = language_code(language) if language else None
        if not self.is_multilingual and self.language not in (None, "en"):
            raise ConfigError("--language", f"{name} understands only English. Give a multilingual {FLAG}.")
        self.votes: dict[str, Counter[str]] = defaultdict(Counter)  # for each file's language

    @torch.no_grad()
    def hear(self, sound: np.ndarray, file: str) -> Heard:
        """Transcribe up to 30 s of sound."""
        encoded, first_token = self.encode(sound)
        tokenizer = self.processor.tokenizer
        if first_token[tokenizer.convert_tokens_to_ids("<|notimestamps|>") - 1] > NO_SPEECH:  # its neighbour
            return Heard()
        code = self.choose_language(first_token, file)
        tokens = self.model.generate(encoder_outputs=encoded, max_new_tokens=most_tokens(sound), **self.task(code))
        words = spoken_words(tokenizer.decode(tokens[0], skip_special_tokens=True))
        return Heard(words, language_name(code)) if words else Heard()

    @torch.no_grad()
    def word_gaps(self, sound: np.ndarray, language: str) -> list[float]:
        """Estimate the times between words, in up to 30 s of speech without pauses."""
        if not hasattr(self.model.generation_config, "alignment_heads"):
            return []
        parts = {"tokenizer": self.processor.tokenizer, "feature_extractor": self.processor.feature_extractor}
        recogniser = transformers.pipeline("automatic-speech-recognition", self.model, dtype=self.model.dtype, **parts)
        options = self.task(language_code(language)) | {"num_beams": 1, "max_new_tokens": most_tokens(sound)}
        self.model.set_attn_implementation("eager")  # the times come from the attention weights
        words = recogniser(sound, return_timestamps="word", generate_kwargs=options)["chunks"]
        self.model.set_attn_implementation("sdpa")
        return [word["timestamp"][0] for word in words[1:] if word["timestamp"][0] is not None]

    def encode(self, sound: np.ndarray) -> tuple[Any, torch.Tensor]:
        """The encoder's output, and the probabilities of the first token: a language, or no speech."""
        model = self.model
        features = self.processor(sound, sampling_rate=RATE, return_tensors="pt").input_features
        encoded = model.get_encoder()(features.to(model.device, model.dtype))
        start = torch.tensor([[model.generation_config.decoder_start_token_id]], device=model.device)
        return encoded, model(encoder_outputs=encoded, decoder_input_ids=start).logits[0, 0].float().softmax(-1).cpu()

    def choose_language(self, first_token: torch.Tensor, file: str) -> str:
        """Choose a clip's language. If its few words leave doubt, use the language of the file's clips so far."""
        if self.language or not self.is_multilingual:
            return self.language or "en"
        tokens = self.model.generation_config.lang_to_id
        shares = Counter({token.strip("<|>"): float(first_token[index]) for token, index in tokens.items()})
        self.votes[file].update(shares)
        ((code, share),) = shares.most_common(1)
        return code if share > SURE_OF_LANGUAGE * shares.total() else self.votes[file].most_common(1)[0][0]

    def task(self, code: str) -> dict[str, Any]:
        return {"language": code, "task": "transcribe"} if self.is_multilingual else {}
