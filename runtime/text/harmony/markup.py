"""The special tokens and the words of harmony.

A message is START, a header, MESSAGE, its content and END. The header has the role, then CHANNEL and a channel's name.
A call's header also has `to=functions.NAME`, before or after the channel, and may end with the content's type. The last
message of a reply ends with RETURN or CALL in place of END.
"""

START = "<|start|>"
CHANNEL = "<|channel|>"
CONSTRAIN = "<|constrain|>"  # It comes before the type of the content.
MESSAGE = "<|message|>"
END = "<|end|>"
RETURN = "<|return|>"
CALL = "<|call|>"
SPECIAL_TOKENS = (START, CHANNEL, CONSTRAIN, MESSAGE, END, RETURN, CALL)

ANALYSIS = "analysis"  # The thinking.
COMMENTARY = "commentary"  # Calls, and words for the user that come before them.
FINAL = "final"  # The answer.

FUNCTIONS = "functions."  # A recipient that begins so is one of the request's tools.
# Patterns for the type of a content, after CONSTRAIN and without it.
MARKED_TYPE = "[A-Za-z0-9_-]{1,32}"
BARE_TYPE = "(?:json|code)"
