"""Check what the describing model answered. What is doubtful gets a note, and is not edited."""

from __future__ import annotations

import re
import unicodedata
from typing import NamedTuple

from h3core.data.triggers import replace_words, words_in
from h3core.prepare.sounds import shortened

THINKING = r"(think|thinking|reasoning)"
REASONING = re.compile(rf"^.*[<\[◁]/{THINKING}[>\]▷]|[<\[◁]{THINKING}[>\]▷].*$", re.DOTALL | re.IGNORECASE)
MARKUP = re.compile(r"</?answer>|<\|\w+\|>|[*#<>\[\]]")
PREAMBLE = re.compile(
    r"^((sure|certainly|okay)[,.!] )?((here is|here's) [^.:]{0,40})?(description|caption)[^.:]{0,40}: |"
    r"^(in )?(the|this|these) (image|picture|photo|video|shot|frame|scene|clip)s?"
    r"( (shows?|depicts?|features?|captures?|is of)|,| (?=we |there )) ?(there (is|are) )?|^(I|we) (can )?see ",
    re.IGNORECASE,
)
QUOTE = re.compile(r"[\"“][^\"”]*[\"”]|(?<!\w)['‘].*?['’](?!\w)")
# A description speaks of the picture. A model that speaks of itself or of the request is refusing or reasoning.
OF_ITSELF = re.compile(
    r"\bI(['’](m|ll|d|ve)| (am|can|cannot|could|do|don['’]t|will|won['’]t|need|must|should|have|apologi[sz]e))\b"
    r"|\b([Tt]he (user|request|prompt|instructions?) (wants|asks|asked|says|said|is asking)|[Aa]s an AI|[Ll]et me)\b"
    r"|(^|[.!] )(Sorry|Unfortunately|Unable to|Okay,|Got it|Hmm|Wait,|Let['’]s|Please|No (image|picture))"
    r"|^(We(['’]re| are| cannot| need)|This (request|content)|Thinking|Reasoning|Analy[sz]|Step 1)"
    r"|\b(content policy|against (my|our|the) guidelines)\b"
)
UNFINISHED = re.compile(r"(,|\b(an?|the|of|on|in|at|to|with|and|is|are|her|his))$")
LONG_ANSWER = 70  # words, from which the limit on tokens may have cut it off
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
    text = " ".join(MARKUP.sub("", REASONING.sub("", answer)).split())
    text = PREAMBLE.sub("", PREAMBLE.sub("", text))
    if not re.search(r"\w", text) or OF_ITSELF.search(QUOTE.sub("", text)):
        given = f"It answered “{shortened(' '.join(answer.split()))}”." if answer.strip() else "Its answer was empty."
        return Checked("", [f"The model refused or gave no description, so write one. {given}"])
    sentences = list(dict.fromkeys(re.split(r"(?<=[.!?]) ", text)))
    is_cut_off = UNFINISHED.search(text) or len(text.split()) > LONG_ANSWER
    if len(sentences) > 1 and is_cut_off and not re.search(r"[.!?][\"”]?$", text):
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
