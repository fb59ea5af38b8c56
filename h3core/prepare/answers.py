"""Check what the describing model answered. What is doubtful gets a note, and is not edited."""

from __future__ import annotations

import re
import unicodedata
from typing import NamedTuple

from h3core.data.triggers import replace_words, words_in
from h3core.prepare.sounds import shortened

REASONING = re.compile(r"^.*</(think|thinking|reasoning)>|<(think|thinking|reasoning)>.*$", re.DOTALL | re.IGNORECASE)
PREAMBLE = re.compile(
    r"^((sure|certainly|okay)[,.!] )?(here is|here's|description)[^.:]{0,80}: |"
    r"^(in )?(the|this|these) (image|picture|photo|video|shot|frame|scene|clip)s?"
    r"( (shows?|depicts?|features?|captures?|is of)|,| (?=we |there )) ?((I|we) (can )?see |there (is|are) )?",
    re.IGNORECASE,
)
# A description speaks of the picture. A model that speaks of itself or of the request is refusing or reasoning.
OF_ITSELF = re.compile(
    r"\bI(['’](m|ll|d|ve)| (am|can|cannot|could|do|don['’]t|will|won['’]t|need|must|should|have|apologi[sz]e))\b"
    r"|\b([Tt]he (user|request|prompt|instructions?) (wants|asks|asked|says|said|is asking)|[Aa]s an AI|[Ll]et me)\b"
    r"|(^|[.!] )(Sorry|Unfortunately|Unable to|Okay,|Got it|Hmm|Wait,|Let['’]s|We need to|No (image|picture))"
    r"|\b(cannot|can['’]t|not able to|not possible to|unable to) (be )?(describ|identif|assist|help|provid|fulfil)"
    r"|\b(content policy|against (my|our|the) guidelines)\b"
)
PERSON = r"(man|woman|person|boy|girl|child|lady|guy)"
OPENING_PERSON = re.compile(rf"^(an?|the) ((young|old|elderly) )?{PERSON}\b(?![-'’])", re.IGNORECASE)
PEOPLE = re.compile(rf"\b({PERSON}|men|women|people|children|another|crowd)\b", re.IGNORECASE)
LOOKS = re.compile(
    r"\b(hair|haired|hairstyle|ponytail|bald|beard|bearded|m[ou]+stache|stubble|skin|complexion|freckles|wrinkles|"
    r"years old|(blue|green|brown|dark|grey|gray|hazel) eyes)\b",
    re.IGNORECASE,
)


class Checked(NamedTuple):
    description: str  # empty if the answer is none
    notes: list[str]


def checked(answer: str, trigger: str | None) -> Checked:
    """Take the description from a model's answer. With `trigger`, the model was asked to call the subject that."""
    text = " ".join(re.sub(r"</?answer>|[*#<>\[\]]", "", REASONING.sub("", answer)).split())
    text = PREAMBLE.sub("", PREAMBLE.sub("", text))
    if not re.search(r"\w", text) or OF_ITSELF.search(re.sub(r"[\"“][^\"”]*[\"”]", "", text)):
        given = f"It answered “{shortened(' '.join(answer.split()))}”." if answer.strip() else "Its answer was empty."
        return Checked("", [f"The model refused or gave no description, so write one. {given}"])
    sentences = list(dict.fromkeys(re.split(r"(?<=[.!?]) ", text)))
    if len(sentences) > 1 and not re.search(r"[.!?][\"”]?$", sentences[-1]):  # cut off at the limit on tokens
        sentences.pop()
    text, notes = " ".join(sentences), []
    letters = [unicodedata.name(letter, "") for letter in text if letter.isalpha()]
    if 2 * sum(name.startswith("LATIN") for name in letters) < len(letters):
        notes.append("The model did not answer in English. Check that this is a description.")
    if not trigger:
        return Checked(text, notes)
    if words_in(text, [trigger]):
        text = replace_words(text, [trigger], lambda word, _: word)  # a model capitalises it
    elif OPENING_PERSON.search(text) and len(PEOPLE.findall(text)) == 1:
        text = OPENING_PERSON.sub(lambda _: trigger, text)
    else:
        notes.append(f"The model did not say who or what {trigger} is here, so the word is put first. Check that.")
    if LOOKS.search(text):
        notes.append(f"The description may mention the looks of {trigger}. Remove those, so that the word learns them.")
    return Checked(text, notes)
