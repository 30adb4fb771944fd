"""From any JSON Schema to a grammar, all of whose texts are valid for it.

`cases` unfolds references and logic, `shapes` says what may be written, and `writer` spells that.
Each step may narrow, and none may widen.
"""
