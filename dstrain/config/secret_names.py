"""Tells from a setting's name whether its value is a credential."""

import re
from typing import Any

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_KEY_KINDS = (
    "access|account|admin|api|app|application|auth|client|consumer|decrypt(ion)?|deploy|encrypt(ion)?|licen[cs]e|master"
    "|private|sas|secret|service|session|shared|signing|ssh|ssl|storage|subscription"
    "|anthropic|aws|azure|comet|gcp|hf|kaggle|openai|wandb"
)
_ACCOUNTS = "admin|db|ftp|key|login|mail|mq|my?sql|mongo|pg|postgres|proxy|redis|root|smtp|ssh|store|user"
# These are matched against a name's words in lower case, joined by underscores.
_ANYWHERE = re.compile(
    rf"(pass_?(word|wd|phrase|code)|secret|credential|authori[sz]ation|(^|_)({_KEY_KINDS})_?key|api_?key"
    r"|(access|api|auth|bearer|hf|refresh|session)_?token|conn(ection)?_?str(ing)?)s?(_|$)"
)
_AT_THE_END = re.compile(
    rf"((^|_)(o?auth|bearer|cookies?|creds?|jwt|pat|pw|sas|webhook(_url)?)|pwd|(^|({_ACCOUNTS})_?)pass)$"
)
_TOKEN = re.compile(r"token(_(value|string|prod|dev))?$")
# Such a setting describes a credential, or says where one is kept.
_ABOUT_A_SECRET = re.compile(
    r"_(arn|column|dir|enabled|env|field|file|header|len(gth)?|method|mode|name|path|provider|scheme|size|type|var)$"
)
_VOCABULARY = re.compile(
    r"(^|_)(audio|begin|bo[ist]|class|cls|eo[dimst]|end|image|img|mask|pad(ding)?|per|placeholder|prefix|reg|sep|special"
    r"|start|stop|suffix|think|trigger|unk|video|vision)_token$"
)
_SPECIAL_TOKEN = re.compile(r"<.*>|\[.*\]|\W*|\d{1,6}(\.\d*)?", re.DOTALL)


def is_secret(name: Any, value: Any) -> bool:
    """Whether `value` must be hidden, as a whole, because it stands under `name`."""
    if not value or value is True:
        return False
    words = "_".join(_WORD.findall(str(name))).lower()
    if _ABOUT_A_SECRET.search(words):
        return False
    is_number = isinstance(value, int | float)  # such as a secret_loss_weight, or the weight of the class "pass"
    if any(not is_number or found.end() == len(words) for found in _ANYWHERE.finditer(words)):
        return True
    if _AT_THE_END.search(words):
        return not is_number or value >= 1000
    # A language model has tokens too.
    return bool(_TOKEN.search(words) and not (_VOCABULARY.search(words) or _SPECIAL_TOKEN.fullmatch(str(value))))
