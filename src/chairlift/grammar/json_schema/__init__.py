"""From any JSON Schema to a grammar that allows every valid answer, and as little more as it can.

`cases` unfolds references and logic, `shaping` gives each value its `shapes`, and `writer` spells
those. What no grammar can say is left to `validation`, which checks the finished answer.
"""
