"""Llama 3: the whole answer is {"name": "f", "parameters": {...}}"""

from chairlift.chat.tools.dialects.hermes import Hermes


class Llama3(Hermes):
    openings, first, closing = (), "{", ""
    before, between, after = "", None, ""
    signs = ("ipython", '"parameters"')
    arguments_key = "parameters"
