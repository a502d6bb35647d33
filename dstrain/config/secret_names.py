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
    rf"((^|_)(o?auth(_header)?|bearer|cookies?|creds?|jwt|pat|pw|sas|webhook(_url)?)|pwd|(^|({_ACCOUNTS})_?)pass)$"
)
_TOKEN = re.compile(r"token(_(value|string|prod|dev))?$")
# Such a setting describes a credential, or says where one is kept.
_ABOUT_A_SECRET = re.compile(
    r"_(arn|column|dir|enabled|env|field|file|len(gth)?|method|mode|name|path|provider|scheme|size|type|var)$"
)
_VOCABULARY = re.compile(
    r"(^|_)(audio|begin|blank|bo[ist]|class|cls|delimiter|eo[dimst]|end|ignore|image|img|instruction|mask|pad(ding)?|per"
    r"|placeholder|prefix|reg|response|sep|special|start|stop|suffix|think|trigger|unk|video|vision)_token$"
)
_SPECIAL_TOKEN = re.compile(r"<.*>|\[.*\]|\W*|#+ .*|\d{1,6}(\.\d*)?", re.DOTALL)
# Names that are often harmless, such as label_key, each with the form of a value that is not.
_DOUBTFUL = [
    (
        re.compile(r"(^|_)(keys?|tokens?|sig|signature|session_?id|sid|otp)(_|$)"),
        re.compile(r"\[?'?[\w+/-]{0,40}?(?=[A-Za-z]*\d)(?=\d*[A-Za-z])[A-Za-z\d]{12}"),
    ),
    (
        re.compile(r"(^|_)(conn|connection|database|db|dsn|login|uri|url)$"),
        re.compile(r"[\w.-]+[:/][^\s/@]+@"),  # a login before a host, as MySQL's and Oracle's drivers take it
    ),
]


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
    if any(names.search(words) and form.match(str(value)) for names, form in _DOUBTFUL):
        return True
    # A language model has tokens too.
    return bool(_TOKEN.search(words) and not (_VOCABULARY.search(words) or _SPECIAL_TOKEN.fullmatch(str(value))))
