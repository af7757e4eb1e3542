"""Substitution matrices in NCBI's text format. Importing this gives `SubstitutionMatrix.read` its reader."""

import os
import re
from typing import NoReturn

from torchext.io._lines import decode, lines, shown, where
from torchext.io._streams import File, Origin
from torchext.structures import FormatError
from torchext.structures.substitution_matrix import SubstitutionMatrix

_WHOLE_NUMBER = re.compile(r"([+-]?[0-9]{1,16})(?:\.0*)?")


def read_scores(origin: Origin) -> SubstitutionMatrix:
    def refuse(number: int, problem: object) -> NoReturn:
        raise FormatError(f"{where(origin.name, number)}: {problem}") from None

    split = ((number, decode(line).partition("#")[0].split()) for number, line in lines(origin))
    body = ((number, words) for number, words in split if words)
    first, alphabet = next(body, (1, []))
    if not alphabet:
        refuse(first, "expected a line of letters, got the end of the file")
    letters: dict[str, str] = {}
    for letter in alphabet:
        if len(letter) != 1 or not letter.isprintable():
            refuse(first, f"expected single letters with spaces between, in UTF-8, got {shown(letter)}")
        if letter.casefold() in letters:
            refuse(first, f"expected distinct letters, whatever their case, got {letter!r} twice")
        letters[letter.casefold()] = letter

    rows: dict[str, list[int]] = {}
    number, labelled = first, True
    for number, words in body:
        if not rows:
            # Some of NCBI's older files leave the rows' letters out.
            labelled = not (len(words) == len(letters) and _WHOLE_NUMBER.fullmatch(words[0]))
        label = words.pop(0) if labelled else alphabet[len(rows) % len(letters)]
        if label.casefold() not in letters:
            refuse(
                number, f"expected a row to begin with one of {''.join(alphabet[:100])}, got {shown(label)}"
            )
        if label.casefold() in rows:
            refuse(number, f"expected one row for {label!r}, got a second")
        if len(words) != len(letters):
            refuse(number, f"expected {len(letters)} scores for {label!r}, got {len(words)}")
        rows[label.casefold()] = [
            int(found[1])
            if (found := _WHOLE_NUMBER.fullmatch(word.replace("\N{MINUS SIGN}", "-")))
            else refuse(number, f"expected a whole number of at most 16 digits, got {shown(word)}")
            for word in words
        ]
    for key, letter in letters.items():
        if key not in rows:
            refuse(number, f"expected a row for {letter!r}, got the end of the file")
    try:
        return SubstitutionMatrix("".join(alphabet), [rows[key] for key in letters])
    except ValueError as error:
        # Letters that fold apart can still share a capital, as i and the dotless i do.
        refuse(first, error)


SubstitutionMatrix._read = staticmethod(lambda path: read_scores(File(os.fsdecode(path))))
