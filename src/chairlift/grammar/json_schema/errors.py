"""The two ways in which a schema can fail."""


class Refused(Exception):
    """It is malformed or too large, so none of it is used."""


class Unenforceable(Exception):
    """No grammar can say it, or none in this form of call."""
