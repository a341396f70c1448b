"""Splits a program's leading options from its operands, as getopt does."""

from stockade.shell.model import Word

Options = dict[str, Word | None]


def split_options(words: tuple[Word, ...], valued: str, final: str = "") -> tuple[Options, tuple[Word, ...]]:
    """`valued` lists the options that take a value, as in "-u --user"; those in `final` also end the options."""
    takes_value, ends_options = valued.split(), final.split()
    options: Options = {}
    index = 0
    while index < len(words) and words[index].text.startswith("-") and words[index].text != "-":
        word = words[index]
        index += 1
        if word.text == "--":
            break
        if word.text.startswith("--"):
            name, has_value, value = word.text.partition("=")
            name = name if name in takes_value else next((o for o in takes_value if o.startswith(name)), name)
        else:
            value = ""
            for end, letter in enumerate(word.text[1:], 2):
                name = f"-{letter}"
                options[name] = None
                if name in takes_value:
                    value = word.text[end:]
                    break
            has_value = value
        options[name] = Word(value, word.line, word.is_literal) if has_value else None
        if name in takes_value and not has_value and index < len(words):
            options[name] = words[index]
            index += 1
        if name in ends_options:
            break
    return options, words[index:]
