"""Tells the added tokens that steer a model from those that are only common text."""

import re

_MARKUP = re.compile(r"<.+>|\[/?[A-Z_]+\]", re.DOTALL)
# Gemma's tokenizers have a token for each of these tags, which web pages are full of.
_WEB_TAG = re.compile(
    r"</?(?:a|b|bbox|blockquote|body|br|caption|code|div|em|footer|h[1-6]|head|hr|html|i|iframe"
    r"|img|li|ol|p|pre|s|span|strong|sub|sup|table|tbody|td|tfoot|th|thead|tr|u|ul)>"
)


def is_web_tag(token: str) -> bool:
    return bool(_WEB_TAG.fullmatch(token))


def is_markup(token: str) -> bool:
    """Whether an added token is a control token, though its tokenizer does not call it special."""
    return bool(_MARKUP.fullmatch(token)) and not is_web_tag(token)
