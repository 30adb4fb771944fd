"""Conversations in no API's form: messages, templates, tools, and the events of an answer."""
