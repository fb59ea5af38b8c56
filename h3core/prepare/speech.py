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
from h3core.weights import side_models

FLAG = "--speech-model"
RATE = 16_000  # Whisper's and the voice detector's
SURE_OF_LANGUAGE = 0.8
NO_SPEECH = 0.6  # Whisper's own limits for its probability of no speech, and for how well a loop compresses
LOOPING = 2.4
UNSURE = -0.8  # the mean log probability of the words' tokens
TOKENS_PER_SECOND = 64  # English takes 4, but in Bengali or Telugu each letter is up to three tokens
MOST_TOKENS = 440  # Whisper's 448, less those that it starts with
FITS = 0.5  # how much a sound must raise that for a text, over silence, for the text to be said in it
FASTEST_SPEECH = 30  # letters a second
ANNOTATION = re.compile(r"\[[^\]]*\]|\([^)]*\)|（[^）]*）|\*[^*]*\*|[♪♫<>]")  # such as [Music]
UNSPACED_LANGUAGES = {"zh", "yue", "ja", "th", "lo", "my", "km", "bo"}
# Whisper learned from subtitles, and writes their remarks on other sounds without brackets too.
REMARKS = re.compile(
    r"\W*((\w+ )?(music|musik|musique|m[uú]sica|muziek|muzyka|müzik|музыка|音楽|音乐|音樂|음악|applause|laughter)"
    r"( play(s|ing))?\W*)+",
    re.IGNORECASE,
)


class Heard(NamedTuple):
    words: str = ""
    language: str = ""  # its English name
    guess: str = ""  # what Whisper wrote, if that is too doubtful to be `words`
    doubt: str = ""  # about either


def known_language(language: str) -> str | None:
    """Return a language's name as it is written in a caption, given its code or name, if Whisper knows it."""
    name = LANGUAGES.get(TO_LANGUAGE_CODE.get(language.lower(), language.lower()))
    return str(name).title() if name else None


def language_code(language: str) -> str:
    """Return Whisper's code for a language, given that code or the English name."""
    code: str = TO_LANGUAGE_CODE.get(language.lower(), language.lower())
    if code not in LANGUAGES:
        hint = suggest(language.lower(), TO_LANGUAGE_CODE)
        raise ConfigError("--language", f"Whisper does not know the language {language!r}. {hint}")
    return code


def language_name(language: str) -> str:
    """Return that name, or refuse the language."""
    return str(known_language(language_code(language)))


def judged(text: str, language: str, seconds: float, confidence: float, no_speech: float, ran_out: bool) -> Heard:
    """Decide whether what Whisper wrote is what was said. `ran_out` means that it did not stop by itself."""
    words = " ".join(ANNOTATION.sub(" ", text).split())
    if not re.search(r"\w", words):
        return Heard()
    # People repeat themselves too, but they stop, and they cannot speak arbitrarily fast.
    is_repeated = len(words.encode()) > LOOPING * len(zlib.compress(words.encode()))
    if is_repeated and (ran_out or len(words) > FASTEST_SPEECH * seconds):
        return Heard("", language, words, "it repeats itself more often than the clip has time for")
    if REMARKS.fullmatch(words):
        return Heard("", language, words, "Whisper writes that for other sounds too")
    # What it makes up for noise and music is short, as "Thank you." is, or has a low probability.
    is_unsure, is_short = confidence < UNSURE, len(words.encode()) < max(30, 5 * seconds)
    if no_speech > (NO_SPEECH / 2 if is_unsure and is_short else NO_SPEECH) and (is_unsure or is_short):
        return Heard("", language, words, "Whisper doubts that it is speech")
    doubts = {"they may go on beyond Whisper's limit": ran_out, "Whisper was unsure of them": is_unsure}
    doubts["Whisper doubts that it is speech"] = no_speech > NO_SPEECH
    doubts["Whisper may have repeated them too often"] = is_repeated
    return Heard(words, language, "", next((doubt for doubt, applies in doubts.items() if applies), ""))


def most_tokens(sound: np.ndarray) -> int:
    return min(MOST_TOKENS, 16 + round(TOKENS_PER_SECOND * len(sound) / RATE))


def quiet_middle(sound: np.ndarray) -> int:
    """Find the quietest twentieth of a second in the middle third of a sound."""
    size, third = RATE // 20, len(sound) // 3
    parts = sound[third : third + third // size * size].reshape(-1, size)
    return third + int((parts**2).sum(axis=1).argmin()) * size + size // 2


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
        no_speech = float(first_token[tokenizer.convert_tokens_to_ids("<|notimestamps|>") - 1])  # its neighbour
        code, limit = self.choose_language(first_token, file, votes=no_speech <= NO_SPEECH), most_tokens(sound)
        options = {"max_new_tokens": limit, "return_dict_in_generate": True, "output_scores": True}
        output = self.model.generate(encoder_outputs=encoded, **options, **self.task(code))
        tokens = output.sequences[0, -len(output.scores) :]
        scores = [score[0].float().log_softmax(-1)[token] for score, token in zip(output.scores, tokens, strict=True)]
        text, ran_out = tokenizer.decode(tokens, skip_special_tokens=True), len(tokens) >= limit
        heard = judged(
            text, language_name(code), len(sound) / RATE, float(sum(scores) / len(scores)), no_speech, ran_out
        )
        if not (ran_out and limit == MOST_TOKENS and heard.words):
            return heard
        halves = [self.hear(half, file) for half in np.split(sound, [quiet_middle(sound)])]
        words = (" " * (code not in UNSPACED_LANGUAGES)).join(half.words for half in halves).strip()
        return heard._replace(words=words, doubt="they were heard in parts") if all(h.words for h in halves) else heard

    @torch.no_grad()
    def is_said(self, sound: np.ndarray, text: str, language: str) -> bool:
        """Test whether a text is what is said. That works on speech which Whisper fails to transcribe by itself."""
        tokenizer = self.processor.tokenizer
        task = [f"<|{language_code(language)}|>", "<|transcribe|>"] * self.is_multilingual
        start = tokenizer.convert_tokens_to_ids(["<|startoftranscript|>", *task, "<|notimestamps|>"])
        written = tokenizer.encode(f" {text}", add_special_tokens=False, split_special_tokens=True)
        if len(written) >= MOST_TOKENS:
            return False
        tokens = torch.tensor([*start, *written, tokenizer.eos_token_id], device=self.model.device)

        def likelihood(own: np.ndarray) -> float:
            logits = self.model(encoder_outputs=self.encode(own)[0], decoder_input_ids=tokens[None, :-1]).logits[0]
            return -float(torch.nn.functional.cross_entropy(logits[len(start) - 1 :].float(), tokens[len(start) :]))

        return likelihood(sound) - likelihood(np.zeros_like(sound)) > FITS

    @torch.no_grad()
    def word_gaps(self, sound: np.ndarray, language: str) -> list[float]:
        """Estimate the times between words, in up to 30 s of speech without pauses."""
        if not hasattr(self.model.generation_config, "alignment_heads"):
            return []
        parts = {"tokenizer": self.processor.tokenizer, "feature_extractor": self.processor.feature_extractor}
        recogniser = transformers.pipeline("automatic-speech-recognition", self.model, dtype=self.model.dtype, **parts)
        options = self.task(language_code(language)) | {"num_beams": 1, "max_new_tokens": most_tokens(sound)}
        self.model.set_attn_implementation("eager")  # the times come from the attention weights
        # The tokenizer splits at spaces, unless its language is one that has none.
        self.processor.tokenizer.language = "chinese" if language_code(language) in UNSPACED_LANGUAGES else None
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

    def choose_language(self, first_token: torch.Tensor, file: str, votes: bool) -> str:
        """Choose a clip's language. If its few words leave doubt, use the language of the file's clips so far."""
        if self.language or not self.is_multilingual:
            return self.language or "en"
        tokens = self.model.generation_config.lang_to_id
        shares = Counter({token.strip("<|>"): float(first_token[index]) for token, index in tokens.items()})
        self.votes[file].update(shares if votes else {})
        ((code, share),) = shares.most_common(1)
        return code if share > SURE_OF_LANGUAGE * shares.total() else (self.votes[file] or shares).most_common(1)[0][0]

    def task(self, code: str) -> dict[str, Any]:
        return {"language": code, "task": "transcribe"} if self.is_multilingual else {}
