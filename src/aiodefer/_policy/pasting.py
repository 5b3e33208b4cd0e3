"""What text picks up on its way from a web page, a word processor or a settings file."""

_DEBRIS = str.maketrans(
    "\u2010\u2011\u2012\u2013\u2014\u2212", "------", "\u200b\u200e\u200f\u2060\ufeff"
)
_QUOTES = "\"'`\u2018\u2019\u201c\u201d"


def unpaste(text: str) -> str:
    """`text` with hyphens for dashes, and without invisible marks or the quotes around it."""
    text = text.translate(_DEBRIS).strip()
    if len(text) > 1 and text[0] in _QUOTES and text[-1] in _QUOTES:
        return text.strip(_QUOTES).strip()
    return text
