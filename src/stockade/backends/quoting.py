"""Quotes what an engine, a node or a guest has said, in a message of ours."""


def one_line(text: object, longest: int = 2000) -> str:
    """Bounded, and with nothing that a terminal would act on."""
    if isinstance(text, bytes):
        text = text.decode(errors="replace")
    return " ".join("".join(each if each.isprintable() else " " for each in str(text)[:longest]).split())
