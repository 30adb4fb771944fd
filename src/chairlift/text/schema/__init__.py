"""From any JSON Schema to a grammar, all of whose texts are valid for it.

`cases` unfolds references and logic, `narrowing` chooses the `shapes` that may be written, and
`writer` spells those. Each step may narrow, and none may widen.
"""
